"""What must hold whatever the machine's memory, precision and load."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import zoo

import lens_arith as la
from lens_arith.engine import budget
from lens_arith.engine.cache import Cache, caching

CLEAN, CORRUPTED = la.tasks.arithmetic_pairs(24, n_operands=3, depth=0)
WORK = {
    "sweep": lambda model: la.ablate(model, CLEAN, method="zero", metric="log_prob"),
    "gradients": lambda model: la.patch(model, CLEAN, CORRUPTED, gradient_steps=1, normalize=False),
    "edges": lambda model: la.attribute_edges(model, CLEAN, CORRUPTED, steps=1, check=2),
}


@pytest.mark.filterwarnings("ignore:The estimates are poor")
@pytest.mark.parametrize("name", WORK)
def test_work_is_found_again_when_less_memory_is_free(name, monkeypatch):
    def run(free, finished):
        monkeypatch.setattr(budget, "_CPU_BYTES", free)
        with caching(model, Cache(finished, (kept := {}).__setitem__)):
            return WORK[name](model).table, kept

    model = zoo.native(num_layers=2)
    table, work = run(2_000_000, {})
    assert run(100_000, {})[1].keys() != work.keys(), "memory should decide the batches"
    again, redone = run(100_000, work)
    assert not redone and again.equals(table)


def test_an_effect_within_half_precisions_noise_is_warned_of(pilot):
    examples = la.tasks.arithmetic(60, n_operands=3, depth=0)
    options = {"site": "neuron", "layers": 1, "neurons": range(24), "metric": "log_prob"}
    half = la.load("pilot", device="cpu").to(torch.bfloat16)
    with pytest.warns(la.InputWarning, match="In bfloat16, rounding alone") as said:
        rough = la.ablate(half, examples, method="zero", **options)
    assert rough.provenance["warnings"] == [str(warning.message) for warning in said]
    with warnings.catch_warnings(action="error"):
        exact = la.ablate(pilot, examples, method="zero", **options)
        la.ablate(half, examples, site="mlp_out", method="zero", metric="log_prob")
    bound = float(str(said[0].message).split("up to ")[1].split(". ")[0])
    errors = np.abs(rough.table["effect"] - exact.table["effect"])
    assert bound / 20 < errors.median() < bound


@pytest.mark.parametrize(("given", "used"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_idle_threads_sleep_unless_the_user_says_otherwise(given, used):
    env = {k: v for k, v in os.environ.items() if k != "OMP_WAIT_POLICY"}
    env |= {"OMP_WAIT_POLICY": given} if given else {}
    code = "import lens_arith, os, sys; print('torch' in sys.modules, os.getenv('OMP_WAIT_POLICY'))"
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert said.split() == ["False", used]
