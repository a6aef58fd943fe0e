"""The auxiliary loss, against the `HookedTransformer`'s cache on one example at a time."""

import pytest
import torch
import torch.nn.functional as F

import lens_arith as la
from lens_arith.models.checkpoints import Checkpoint
from lens_arith.tasks.intermediates import intermediates
from lens_arith.tasks.splits import split_of
from lens_arith.training.arithmetic import ArithmeticRun
from lens_arith.training.auxiliary import Readouts, lesson
from lens_arith.training.config import Auxiliary, Config
from lens_arith.training.packing import pack_tree
from lens_arith.training.streams import HeldOut
from lens_arith.training.twin import Twin

pytestmark = pytest.mark.usefixtures("few_held_out")
SHAPE = {"d_model": 16, "num_layers": 4, "num_heads": 2, "d_ff": 24}
LAYERS = {"column_layers": [0, 1], "digit_layers": [1, 2]}


def config(model=SHAPE, data=None, auxiliary=LAYERS, **training):
    return {
        "model": model,
        "data": data or {"preset": "step-free"},
        "training": {"steps": 4, "batch_size": 24, "auxiliary": auxiliary} | training,
    }


def naive_losses(model, readouts, prompt):
    cache = model.run_with_cache(prompt)[1]

    def read(name, layer, at):
        normed = F.layer_norm(cache["resid_post", layer][0, at + 1], [16])
        return readouts[f"readout.{name}"] @ normed + readouts[f"readout.{name}_bias"]

    for found in intermediates(prompt[:-1]):
        if found.stage < 2 and split_of(prompt[found.start : found.end]) == "train":
            errors = 5 * read("columns", found.stage, found.end)
            errors = (errors - torch.tensor(found.column_totals(6))).abs()
            columns = torch.where(errors < 0.1, 5 * errors**2, errors - 0.05).mean()
            digits = [*map(int, f"{abs(found.value):06}"[:-7:-1]), int(found.value < 0)]
            logits = read("digits", found.stage + 1, found.end).view(7, 10)
            yield (columns + F.cross_entropy(logits, torch.tensor(digits))).item()


def test_each_intermediate_is_read_at_its_token_and_layer():
    settings = Config.parse(config(auxiliary=LAYERS | {"weight": {0: 4, 1: 0}}))
    run = ArithmeticRun(settings, "cpu")
    readouts = Readouts(settings.training.auxiliary, 16, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    for weight in readouts.weights.values():
        weight.data.normal_(generator=generator)
    (batch,) = run.stream(1)
    assert set(batch.stages.tolist()) == {0, 1}
    _, streams = Twin(run.model, [0, 1, 2])(batch.tree)
    losses = [
        loss
        for prompt, _ in run.source(1)
        for loss in naive_losses(run.model, readouts.weights, prompt)
    ]
    expected = 3 * sum(losses) / len(losses)
    assert readouts.loss(streams, batch).item() == pytest.approx(expected, rel=1e-5)


def test_a_factor_that_is_a_held_out_problem_is_not_taught():
    run = ArithmeticRun(Config.parse(config()), "cpu")
    sums = {split_of(f"{a}+{a}"): a for a in range(11, 99)}

    def taught(split, *in_files):
        prompt = f"({sums[split]}+{sums[split]})*2="
        tree = pack_tree([run.tokenize(prompt, "0")], 32)
        first_stage = Auxiliary(column_layers=[0], digit_layers=[0])
        batch = lesson(tree, [prompt], HeldOut(in_files), first_stage, 0)
        loss = Readouts(first_stage, 16, "cpu").loss(Twin(run.model, [0])(tree)[1], batch)
        assert (loss > 0) == (len(batch.nodes) > 0)
        return len(batch.nodes)

    assert [taught(split) for split in ("train", "val", "test")] == [1, 0, 0]
    assert taught("train", f"{sums['train']} + {sums['train']} =") == 0


def test_it_changes_the_weights_and_adds_none(tmp_path):
    plain = la.train(config(auxiliary=None)).weights()
    la.train(config(), out=tmp_path)
    stored = Checkpoint.open(tmp_path)
    assert set(stored.files) == {"weights"}
    taught = stored.tensors("weights")
    assert set(taught) == set(plain)
    assert not torch.allclose(taught["blocks.0.up"], plain["blocks.0.up"], atol=1e-7)
    unweighted = la.train(config(auxiliary=LAYERS | {"weight": {0: 0}})).weights()
    torch.testing.assert_close(unweighted, plain)


def test_a_stopped_run_resumes_with_its_readouts(tmp_path, monkeypatch):
    settings = config(save_interval=2)
    whole = la.train(settings).weights()
    stream = ArithmeticRun.stream

    def stopping(run, step):
        if step == 3:
            raise KeyboardInterrupt
        return stream(run, step)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ArithmeticRun, "stream", stopping)
        la.train(settings, out=tmp_path)
    assert Checkpoint.open(tmp_path).training["step"] == 2
    torch.testing.assert_close(la.train(settings, out=tmp_path).weights(), whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"auxiliary": LAYERS | {"digit_layers": [1]}}, "one layer for each stage"),
        ({"auxiliary": LAYERS | {"digit_layers": [1, 3]}}, "names layer 3.*before the last"),
        ({"model": {"kind": "lstm"}}, "only for a transformer"),
        ({"data": {"preset": "addition"}}, "a preset of expressions"),
        ({"data": {"train_path": "sums.csv"}}, "a preset of expressions"),
        ({"data": {"preset": "pilot", "spacing": "+"}}, "no spacing"),
        ({"data": {"preset": "pilot", "separator": " = "}}, "no other separator"),
        ({"data": {"preset": "pilot", "mix": [{"preset": "polynomial", "share": 0.1}]}}, "preset"),
        ({"data": {"preset": "pilot", "task": {"n_operands": 101}}}, "at most 100 operands"),
    ],
)
def test_where_it_cannot_apply_it_is_refused(change, cause):
    with pytest.raises(la.InputError, match=cause):
        Config.parse(config(**change))
