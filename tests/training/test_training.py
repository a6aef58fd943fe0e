import json
import subprocess
import sys
import time

import pytest
import torch
import yaml

import lens_arith as la
from lens_arith.models.checkpoints import Checkpoint
from lens_arith.storage import asset
from lens_arith.training.arithmetic import ArithmeticRun
from lens_arith.training.config import Config
from lens_arith.training.config_files import read_config
from lens_arith.training.optimizers import Muon
from lens_arith.training.streams import IGNORED

MODEL = {"d_model": 16, "num_layers": 1, "num_heads": 2, "d_ff": 16}


def config(model=MODEL, data=None, **training):
    return {
        "model": model,
        "data": data or {"preset": "addition"},
        "training": {"steps": 4, "batch_size": 8} | training,
    }


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, cli):
    settings = config(
        MODEL | {"dropout": 0.1},
        steps=150,
        save_interval=7,
        snapshots=[100],
        optimizer={"name": "muon", "lr": 3e-3, "warmup_steps": 5},
    )
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
    command = ["train", "--config", tmp_path / "c.yaml", "--device", "cpu", "--out"]
    with subprocess.Popen(
        [sys.executable, "-m", "lens_arith", *command, tmp_path / "broken"]
    ) as process:
        while not (tmp_path / "broken" / "checkpoint.json").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < Checkpoint.open(tmp_path / "broken").training["step"] < 150
    assert cli(*command, tmp_path / "broken")[0] == cli(*command, tmp_path / "whole")[0] == 0
    for part in ".", "snapshots/step-100":
        broken, whole = (Checkpoint.open(tmp_path / name / part) for name in ("broken", "whole"))
        assert broken.files == whole.files  # They are named after their content.
        assert broken.training["curve"] == whole.training["curve"]
    status, _, err = cli(*command, tmp_path / "whole", "--seed", 1)
    assert status == 2 and "other settings (seed)" in err


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MODEL, {"precision": "bf16"}),
        (MODEL, {"precision": "fp16"}),
        (MODEL, {"loss": "all"}),
        ({"kind": "mamba", "d_model": 16, "num_layers": 1}, {}),
    ],
)
def test_the_loss_falls(tmp_path, model, options):
    settings = config(
        model, steps=30, eval_interval=10, optimizer={"lr": 1e-2, "warmup_steps": 0}, **options
    )
    run = ArithmeticRun(Config.parse(settings))
    curve = run.fit(tmp_path)
    assert curve[-1]["loss"] < curve[0]["loss"] - 0.1
    torch.testing.assert_close(la.load(tmp_path)("12+34="), run.model("12+34="))


@pytest.mark.parametrize("loss", ["answer", "all"])
def test_which_tokens_carry_loss(loss):
    run = ArithmeticRun(Config.parse(config(data={"preset": "pilot"}, loss=loss)))
    ((tokens, targets),) = run.stream(0)
    for fed, wanted in zip(tokens, targets, strict=True):
        text = run.model.to_string(fed).replace("<PAD>", "").removeprefix("<BOS>")
        assert (
            run.model.to_string(wanted[wanted != IGNORED])
            == (text if loss == "all" else text.partition("=")[2]) + "<EOS>"
        )


def test_muon_agrees_with_pytorchs():
    torch.manual_seed(0)
    start, gradients = torch.randn(12, 8), torch.randn(3, 12, 8)
    ours, theirs = (
        torch.nn.Parameter(start.view(12, 2, 4).transpose(0, 1).clone()),
        torch.nn.Parameter(start.clone()),
    )
    optimizers = (
        Muon([ours], 0.1, 0.1),
        torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.view(12, 2, 4).transpose(0, 1).clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.transpose(0, 1).flatten(1), theirs, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("name", "shipped"), [("pilot", "pilot"), ("mamba", "pilot-mamba")])
def test_shipped_models_were_made_by_the_shipped_configs(name, shipped):
    stored = Checkpoint.open(asset("models", shipped)).training
    assert Config.parse(stored["recipe"]["config"]) == read_config(name)
    assert stored["step"] == read_config(name).training.steps


def test_the_10m_config():
    run = ArithmeticRun(read_config("10m"), "cpu")
    assert 10e6 < sum(w.numel() for w in run.model.weights().values()) < 11e6


def test_a_step_free_config_trains_with_its_own_flags(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        cli(
            "data",
            "--preset",
            "step-free",
            "--num-train",
            40,
            "--num-val",
            8,
            "--num-test",
            8,
            "--output-dir",
            "data",
        )[0]
        == 0
    )
    text = """
model: {name: old, vocab_size: 35, d_model: 16, num_layers: 1, num_heads: 2, d_ff: 16, max_seq_len: 32, dropout: 0.1, use_rope: true, tie_weights: true, ffn_type: gelu}
data: {train_path: data/train.jsonl, val_path: data/val.jsonl, test_path: data/test.jsonl, max_seq_len: 32, use_steps: false, step_masking_mode: none}
training: {num_epochs: 4, batch_size: 32, eval_interval: 2, save_interval: 2, optimizer: {lr: 3e-4, weight_decay: 0.01, warmup_steps: 2, betas: [0.9, 0.95]}}
logging: {use_wandb: false, wandb_project: x, log_interval: 25}
""".replace(", ", ",\n  ")  # noqa: E501
    (tmp_path / "old.yaml").write_text(text)
    status, out, err = cli(
        "train",
        "--config",
        "old.yaml",
        "--output-dir",
        "run",
        "--seed",
        1,
        "--device",
        "cpu",
        "--batch-size",
        10,
        "--json",
    )
    assert status == 0 and "logging.use_wandb" in err
    assert [row["step"] for row in json.loads(out)] == [8, 16]
    assert "".join(la.load("run").to_str_tokens("1+2=")) == "<BOS>1+2 = "
    status, out, _ = cli(
        "evaluate",
        "--checkpoint",
        "run",
        "--data",
        "data/test.jsonl",
        "--ablate-layer",
        0,
        "--ablate-head",
        1,
        "--json",
    )
    assert status == 0 and "effect" in json.loads(out)[0]
    (tmp_path / "old.yaml").write_text(text.replace("use_steps: false", "use_steps: true"))
    status, _, err = cli("train", "--config", "old.yaml", "--out", "run", "--force")
    assert status == 2 and "use_steps" in err and (tmp_path / "run" / "checkpoint.json").exists()
