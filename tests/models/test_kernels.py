"""The quicker routes against the model's own."""

import numpy as np
import pytest
import torch
import zoo
from transformers.activations import NewGELUActivation

import lens_arith as la
from lens_arith.models import kernels
from lens_arith.models.loading import runner_for

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
TOKENS = torch.randint(3, 15, (4, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def packs(monkeypatch):
    """Pack as a processor would that gains by it, and list what was packed."""
    packed, pack = [], kernels._pack
    monkeypatch.setattr(kernels, "packing_pays", lambda: True)
    monkeypatch.setattr(kernels, "_SMALLEST", 1)
    monkeypatch.setattr(kernels, "_ROWS_FIRST", 50)
    monkeypatch.setattr(kernels, "_pack", lambda weight: packed.append(weight) or pack(weight))
    return packed


def logits(runner):
    return runner.unembed(runner.run(TOKENS))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_neox", "mamba"])
def test_packed_weights_change_no_score(name, packs, monkeypatch):
    def scores():
        return la.ablate(model, zoo.PROBLEMS, site="resid_pre", metric="log_prob").table["value"]

    model = zoo.small(name)
    packed = scores()
    assert packs
    monkeypatch.setattr(kernels, "packing_pays", lambda: False)
    np.testing.assert_allclose(packed, scores(), atol=1e-4)


@pytest.mark.parametrize("gradients", [False, True])
def test_the_quick_gelu_is_gpt2s(gradients):
    x = torch.linspace(-60, 60, 150_000).view(2, -1, 3).requires_grad_(gradients)
    torch.testing.assert_close(
        kernels._gelu(x.clone()), NewGELUActivation()(x), atol=2e-6, rtol=1e-6
    )


def test_a_changed_weight_is_noticed(packs):
    model = la.wrap(zoo.raw("gpt2"), vocab=zoo.VOCAB)
    runner, own = runner_for(model), la.unwrap(model)
    weight = own.transformer.h[0].mlp.c_fc.weight
    with runner.inference():
        before = [logits(runner) for _ in range(2)][-1]
        count = len(packs)
        weight.mul_(2)
        torch.testing.assert_close(logits(runner), own(TOKENS).logits, atol=1e-4, rtol=0)
        assert len(packs) == count + 1 > 1
    weight.data.div_(2)
    with runner.inference():
        for _ in range(2):
            torch.testing.assert_close(logits(runner), before, atol=1e-4, rtol=0)


def test_copies_stay_within_their_budget_and_out_of_gradients(packs, monkeypatch):
    runner = runner_for(zoo.small("gpt2"))
    with runner.inference(), torch.enable_grad():
        assert all(runner.run(TOKENS).requires_grad for _ in range(2)) and not packs
    monkeypatch.setattr(kernels, "_MOST_BYTES", budget := 40_000)
    with runner.inference():
        logits(runner), logits(runner)
    assert budget / 2 < sum(weight.nbytes for weight in packs) <= budget


@pytest.mark.parametrize(("default", "pays"), [(1.1, False), (1.5, True)])
def test_packing_is_chosen_only_where_it_is_clearly_quicker(default, pays, monkeypatch):
    def seconds(rival, number):
        return default if rival.func is torch.nn.functional.linear else 1

    monkeypatch.setattr(kernels.timeit, "timeit", seconds)
    assert kernels.packing_pays.__wrapped__() is pays
