"""The twin on packed rows, against the `HookedTransformer` on one example at a time."""

import shutil

import pytest
import torch
import torch._inductor.exc
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import lens_arith as la
from lens_arith.training.arithmetic import ArithmeticRun
from lens_arith.training.config import Config
from lens_arith.training.packing import IGNORED, Tokenized, pack_tree
from lens_arith.training.twin import Twin

pytestmark = pytest.mark.usefixtures("few_held_out")
SHAPE = {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_ff": 24}


def run_of(model=None, data=None, **training):
    settings = {
        "model": SHAPE if model is None else model,
        "data": {"preset": "pilot"} | (data or {}),
        "training": {"steps": 2, "batch_size": 12} | training,
    }
    run = ArithmeticRun(Config.parse(settings), "cpu")
    generator = torch.Generator().manual_seed(0)
    for weight in run.model.weights().values():  # Biases start at zero, which would hide them.
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return run


def assert_twin_matches(run, twin, step=0):
    total = 0
    for prompt, answer in run.source(step):
        tokens = run.model.to_tokens(f"{prompt}{answer}<EOS>")[0]
        losses = F.cross_entropy(run.model(tokens[None, :-1])[0], tokens[1:], reduction="none")
        total += (losses if run.settings.loss == "all" else losses[-len(answer) - 1 :]).sum()
    (packed,) = run.stream(step)
    assert len(packed.rows) < 12
    weights, loss = list(run.model.weights().values()), twin(packed)[0]
    torch.testing.assert_close(loss, total)
    gradients = [torch.autograd.grad(value, weights) for value in (loss, total)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "data", "loss"),
    [
        ({}, {}, "answer"),
        ({"num_layers": 1}, {"spacing": "+", "separator": " = "}, "all"),
        ({"use_rope": False, "tie_weights": False, "ffn_type": "geglu"}, {}, "answer"),
        ({"ffn_type": "swiglu"}, {"preset": "polynomial"}, "all"),
    ],
)
def test_loss_and_gradients_equal_the_hooked_transformers(model, data, loss):
    run = run_of(SHAPE | model | {"max_seq_len": 64}, data, loss=loss)
    run.width = 64
    assert_twin_matches(run, Twin(run.model))


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_the_compiled_twin_does_too_at_every_size_of_batch():
    run = run_of(SHAPE | {"num_layers": 1})
    twin = Twin(run.model)
    twin.compile(run.stream(0)[0])
    assert twin.compiled is not None
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(4):
            assert_twin_matches(run, twin, step)


def test_without_a_compiler_training_runs_plainly_and_says_so(tmp_path, monkeypatch):
    def train(compile):
        settings = {"steps": 2, "batch_size": 12, "compile": compile}
        shape = SHAPE | {"num_layers": 1, "d_ff": 8}
        return la.train({"model": shape, "data": {"preset": "addition"}, "training": settings})

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (str(tmp_path / "absent"),))
    with pytest.warns(la.InputWarning, match="without compiling"):
        model = train(True)
    # Left to choose, so short a run does not try, and so gives no warning.
    assert torch.equal(model("12+34="), train(None)("12+34="))


def test_without_triton_training_runs_plainly_and_says_so(monkeypatch):
    def missing(*args):
        raise torch._inductor.exc.TritonMissing(None)

    monkeypatch.setattr(torch, "compile", lambda *args, **options: missing)
    config = {"model": SHAPE, "data": {"preset": "addition"}}
    with pytest.warns(la.InputWarning, match="without compiling.*working triton"):
        model = la.train(config | {"training": {"steps": 2, "compile": True}})
    assert torch.equal(model("12+34="), la.train(config, steps=2)("12+34="))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"precision": "bf16"}])
def test_cuda_trains_as_the_cpu_does(options):
    optimizer = {"name": "muon", "lr": 3e-3, "warmup_steps": 2}
    training = {"steps": 30, "eval_interval": 10, "optimizer": optimizer}
    config = {"model": SHAPE, "data": {"preset": "pilot"}, "training": training}
    cpu = la.train(config, device="cpu").curve["loss"]
    gpu = la.train(config | {"training": training | options}, device="cuda").curve["loss"]
    assert gpu.tolist() == pytest.approx(cpu, abs=0.02 if "precision" in options else 1e-3)


def test_dropout_acts_in_the_twin():
    run = run_of(SHAPE | {"dropout": 0.5})
    twin, (packed,) = Twin(run.model), run.stream(0)
    assert twin(packed)[0] != twin(packed)[0]


@given(st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=13), min_size=1), st.data())
def test_packing_keeps_every_example_whole_and_each_prefix_once(texts, data):
    lessons = [Tokenized(ids, data.draw(st.integers(1, len(ids) - 1))) for ids in texts]
    packed = pack_tree(lessons, 12)
    prefixes = [
        tuple(packed.tokens[packed.rows[place // 12, place % 12 - back : place % 12 + 1]].tolist())
        for place, back in zip(packed.places, packed.positions, strict=True)
    ]
    assert sorted(prefixes) == sorted({(*ids[:at],) for ids in texts for at in range(1, len(ids))})
    fed = packed.tokens[packed.rows.flatten()].tolist()
    for start, ids in zip(packed.starts, texts, strict=True):
        assert fed[start : start + len(ids) - 1] == ids[:-1]
    found = zip(packed.scored.tolist(), packed.targets.tolist(), strict=True)
    assert sorted((prefixes[node], target) for node, target in found) == sorted(
        ((*ids[:at],), ids[at]) for ids, first in lessons for at in range(first, len(ids))
    )


@pytest.mark.parametrize("loss", ["answer", "all"])
def test_which_tokens_carry_loss_in_a_model_that_is_not_packed(loss):
    run = run_of({"kind": "mamba", "d_model": 16, "num_layers": 1}, loss=loss)
    ((tokens, targets),) = run.stream(0)
    for fed, wanted in zip(tokens, targets, strict=True):
        text = run.model.to_string(fed).replace("<PAD>", "").removeprefix("<BOS>")
        assert (
            run.model.to_string(wanted[wanted != IGNORED])
            == (text if loss == "all" else text.partition("=")[2]) + "<EOS>"
        )
