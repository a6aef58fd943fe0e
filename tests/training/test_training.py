import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import yaml
from transformer_lens import HookedTransformer

import lens_arith as la
from lens_arith.models.checkpoints import Checkpoint
from lens_arith.storage.files import asset
from lens_arith.tasks.splits import split_of
from lens_arith.training.arithmetic import ArithmeticRun
from lens_arith.training.config import Config
from lens_arith.training.config_files import read_config
from lens_arith.training.optimizers import Muon

MODEL = {"d_model": 16, "num_layers": 1, "num_heads": 2, "d_ff": 16}


def config(model=MODEL, data=None, **training):
    return {
        "model": model,
        "data": data or {"preset": "addition"},
        "training": {"steps": 4, "batch_size": 8} | training,
    }


def test_a_run_killed_twice_resumes_to_the_same_weights(tmp_path, cli):
    settings = config(
        MODEL | {"dropout": 0.1},
        {"preset": "addition", "mix": [{"preset": "pilot", "share": {0: 0.8, 1: 0.1}}]},
        steps=200,
        save_interval=7,
        snapshots=[100],
        optimizer={"name": "muon", "lr": 3e-3, "warmup_steps": 5},
    )
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
    command = ["train", "--config", tmp_path / "c.yaml", "--device", "cpu", "--out"]
    index, reached = tmp_path / "broken" / "checkpoint.json", [0]

    def step():
        return json.loads(index.read_text())["training"]["step"] if index.exists() else 0

    for _ in range(2):
        with subprocess.Popen([sys.executable, "-m", "lens_arith", *command, index.parent]) as run:
            while step() == reached[-1] and run.poll() is None:
                time.sleep(0.01)
            run.kill()
        reached.append(step())
    assert 0 < reached[1] < reached[2] < 200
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


def test_two_threads_give_the_same_weights_twice(few_held_out):
    threads = torch.get_num_threads()
    settings = Config.parse(config({"num_layers": 1}, {"preset": "pilot"}, steps=2, batch_size=256))
    runs = [ArithmeticRun(settings, "cpu") for _ in range(2)]
    torch.set_num_threads(2)
    try:
        for run in runs:
            run.fit(None)
    finally:
        torch.set_num_threads(threads)
    first, second = (run.model.weights() for run in runs)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not torch.are_deterministic_algorithms_enabled()


def test_train_gives_what_load_gives_and_keeps_nothing_without_out(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    settings = config(eval_interval=2)
    with torch.no_grad():
        kept_nowhere = la.train(settings, steps=np.int64(6), seed=3)
    assert not list(tmp_path.iterdir())
    stored = la.train(settings, out="run", steps=6, seed=3)
    for model in stored, la.load("run"), la.train(settings, out="run", steps=6, seed=3):
        assert isinstance(model, HookedTransformer)
        assert torch.equal(model("12+34="), kept_nowhere("12+34="))
    assert stored.curve["step"].tolist() == [2, 4, 6] and stored.curve.equals(kept_nowhere.curve)
    assert not torch.equal(la.train(settings, steps=6, seed=4)("12+34="), stored("12+34="))
    with pytest.raises(la.InputError, match="other settings"):
        la.train(settings, out="run", steps=7)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
    status, _, err = cli("train", "--config", "c.yaml", "--out", "run", "--steps", 6, "--seed", 3)
    assert status == 0 and "Reusing" in err


def test_shares_of_a_mix_change_over_the_run_and_hold_out_the_same_problems():
    products = {"task": {"n_operands": 2, "depth": 0, "operators": "*"}, "share": {0: 1, 0.5: 0.2}}
    data = {"preset": "step-free", "task": {"operators": "+-"}, "mix": [products]}
    run = ArithmeticRun(Config.parse(config(data=data, steps=100, batch_size=1000)))
    for step, share in (0, 1.0), (25, 0.6), (50, 0.2), (99, 0.2):
        prompts = [prompt for prompt, _ in run.source(step)]
        assert np.mean(["*" in prompt for prompt in prompts]) == pytest.approx(share, abs=0.05)
        assert {split_of(prompt) for prompt in prompts} == {"train"}


LONG = {"preset": "addition", "mix": [{"task": {"digits": 20}, "share": {0.9: 0, 1: 1}}]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (config(optimiser={}), "Did you mean 'optimizer'"),
        (config(data={"preset": "pilot", "mix": [{"shar": 1}]}), "Did you mean 'share'"),
        (config(data={"preset": "pilot", "mix": [{"share": 0.6}] * 2}), "add up to 1.2"),
        (config(MODEL | {"num_heads": 3}), "must divide into 3 heads"),
        (config(optimizer={"betas": [0.9, 1.5]}), "betas"),
        (config({"kind": "lstm"}, compile=True), "only a transformer"),
        (config(steps=10**12), "steps"),
        (config(batch_size=10**9), "batch_size"),
        (config({"d_model": 1024}, batch_size=10**6), "batch_size is too large"),
        (config({"d_model": 2**16, "num_layers": 99}), "shape is too large"),
        (config({"d_ff": 10**12}), "too large|d_ff"),
        (config({"max_seq_len": 2**20}), "max_seq_len is too large"),
        (config(MODEL | {"num_layers": 10**6}), "num_layers"),
        (config({"kind": "mamba", "d_state": 10**12}), "too large|d_state"),
        (config(steps=10**6, keep_every=10), "at most 1,000 checkpoints"),
        (config(keep_every=5), "keep_every goes beyond"),
        (config(snapshots=[10**30]), "snapshots goes beyond"),
        (config(optimizer={"decay_share": 0.2, "decay_through": {2: 0.5}}), "either decay_share"),
        (config(optimizer={"decay_through": {9: 0.5}}), "decay_through names step 9"),
        (config(data={"preset": "addition", "spacing": "/"}), "spacing cannot apply"),
        (config(data={"preset": "addition", "allow_wrong_answers": True}), "is for files"),
        (
            config(
                data={
                    "preset": "modular",
                    "task": {"test_share": 0.5},
                    "mix": [{"preset": "addition", "share": 0.1}],
                }
            ),
            "test_share",
        ),
        (config() | {"data": []}, "data must be a section"),
        (config(data=LONG, steps=100), "longer than the model's context of 32"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, settings, cause):
    with pytest.raises(la.InputError, match=cause):
        la.train(settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", [{"force": True}, {"keep_every": 2}, {"snapshots": 0}])
def test_options_that_need_a_folder_are_refused_without_one(option):
    with pytest.raises(la.InputError, match=next(iter(option))):
        la.train(config(), **option)


CHANGES = {
    "model": {
        "d_model": 8,
        "num_layers": 2,
        "num_heads": 1,
        "d_ff": 8,
        "d_state": 4,
        "dropout": 0.5,
        "use_rope": False,
        "tie_weights": False,
        "ffn_type": "swiglu",
    },
    "data": {"spacing": "+", "separator": " = ", "preset": "pilot"},
    "training": {"steps": 3, "batch_size": 3, "loss": "all", "precision": "bf16"},
    "optimizer": {
        "name": "muon",
        "lr": 0.1,
        "weight_decay": 5,
        "betas": [0.1, 0.1],
        "warmup_steps": 3,
        "decay_share": 1,
        "decay_through": {1: 0.1},
        "clip": 1e-9,
    },
}


@pytest.mark.parametrize("kind", ["transformer", "mamba", "lstm"])
def test_each_key_changes_the_weights_or_is_refused_by_name(kind, few_held_out):
    def weights(section="model", **change):
        model = {"kind": kind, "d_model": 16, "num_layers": 1}
        settings = config(model, steps=2, optimizer={"warmup_steps": 0})
        (settings | settings["training"])[section].update(change)
        run = ArithmeticRun(Config.parse(settings), "cpu")
        run.fit(None)
        return torch.cat([weight.flatten() for weight in run.model.weights().values()])

    plain = weights()
    assert torch.equal(weights(), plain)
    for section, changes in CHANGES.items():
        for key, value in changes.items():
            try:
                assert not torch.equal(weights(section, **{key: value}), plain), key
            except la.InputError as error:
                assert f"{key} has no meaning" in str(error)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_lstm_trains_in_half_precision_on_any_processor(precision, few_held_out):
    def last_loss(precision):
        model = {"kind": "lstm", "d_model": 16, "num_layers": 1}
        settings = config(model, steps=5, precision=precision, optimizer={"warmup_steps": 0})
        return ArithmeticRun(Config.parse(settings), "cpu").fit(None)[-1]["loss"]

    assert last_loss(precision) == pytest.approx(last_loss("fp32"), rel=0.02)


def test_a_context_that_just_fits_is_accepted():
    settings = config(
        MODEL | {"max_seq_len": 7},
        {"preset": "pilot", "task": {"n_operands": 2, "depth": 0, "operators": "+"}},
    )
    assert la.train(settings).cfg.n_ctx == 7


@pytest.mark.parametrize("save_interval", [1, 2])
def test_a_run_that_diverges_keeps_a_checkpoint_that_works(tmp_path, save_interval):
    optimizer = {"lr": 1e-3, "weight_decay": 3e4, "warmup_steps": 0, "decay_share": 0}
    settings = config(steps=50, save_interval=save_interval, optimizer=optimizer)
    with pytest.raises(la.InputError, match=r"loss became .* checkpoint of step \d+ is kept"):
        la.train(settings, out=tmp_path)
    assert la.load(tmp_path)("12+34=").isfinite().all()


@pytest.mark.parametrize("shape", [(12, 8), (32, 8), (8, 8), (8, 12), (6, 12)])
@pytest.mark.parametrize("heads", ["across", "down", None])
def test_muon_agrees_with_pytorchs(shape, heads):
    def split(matrix):
        if heads == "across":
            return matrix.unflatten(1, (-1, 2)).transpose(0, 1).contiguous()
        return matrix.unflatten(0, (-1, 2)).clone() if heads else matrix.clone()

    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(3, *shape)
    ours, theirs = torch.nn.Parameter(split(start)), torch.nn.Parameter(start.clone())
    # Ours scales by a weight's longest side, which for heads is the model's width.
    rate = 0.1 * (max(ours.shape) / max(shape)) ** 0.5
    optimizers = (
        Muon([ours], 0.1, 0.1),
        torch.optim.Muon([theirs], rate, 0.01 / rate, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in gradients:
        ours.grad, theirs.grad = split(gradient), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.data, split(theirs.data), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("name", "shipped"), [("pilot", "pilot"), ("mamba", "pilot-mamba")])
def test_shipped_models_were_made_by_the_shipped_configs(name, shipped):
    stored = Checkpoint.open(asset("models", shipped)).training
    assert Config.parse(stored["recipe"]["config"]) == read_config(name)
    assert stored["step"] == read_config(name).training.steps


def test_a_recipe_from_before_mix_and_compile_still_matches():
    stored = Checkpoint.open(asset("models", "pilot")).training
    assert stored["recipe"]["config"] == read_config("pilot").recipe()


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
