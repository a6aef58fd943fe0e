"""The shipped models, on expressions that scripts/shapes.py lists and works out by itself."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import lens_arith as la
from lens_arith.models.checkpoints import INDEX, Checkpoint
from lens_arith.storage.files import asset
from lens_arith.tasks.expressions import parse
from lens_arith.tasks.splits import split_of
from lens_arith.training.config import Config
from lens_arith.training.config_files import read_config

shapes = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/shapes.py")))
# A file's name is a hash of its weights, which loading checks.
WEIGHTS = {
    "pilot": "ca04e271abe98d13",
    "pilot-mamba": "88cdf019c829f92d",
    "pilot-v2": "d7791c82bddfbaaf",
    "step-free": "ce98ccc9ad0520ba",
    "step-free-v2": "76a4f627d0fa0b30",
}


def accuracy(model, texts):
    return sum(shapes.right(model, texts).values()) / len(texts)


def test_every_tree_is_listed():
    """Without doubled or outermost pairs, the counts are the little Schröder numbers."""
    plain = [
        tree.operands
        for tree in shapes.trees(5, range(4))
        if len(set(tree.pairs)) == len(tree.pairs) and (0, tree.operands - 1) not in tree.pairs
    ]
    assert Counter(plain) == {2: 1, 3: 3, 4: 11, 5: 45}


def test_each_row_holds_what_it_is_named_for():
    sets = shapes.one_digit(40)
    for depth, name in enumerate(["Depth 0", "Depth 1", "Depth 2", "Depth 3, never trained on"]):
        for text in sets[name]:
            parsed = parse(text)
            assert (parsed.depth, split_of(text)) == (depth, "test")
            assert parsed.value == shapes.value(shapes.syntax(text))
            assert abs(parsed.value) <= 99
    assert all(text.find(")") < text.rfind("(") for text in sets["Brackets side by side"])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("(1+2)-3", "No product"),
        ("((12*34))", "One product of two numbers, alone"),
        ("12*34+5", "One product of two numbers, first"),
        ("5-(12*34)", "One product of two numbers, later"),
        ("(5-12)*34", "One product, with a sum or difference as a factor"),
        ("1*2+3*4", "Two products"),
    ],
)
def test_products_are_told_apart(text, kind):
    assert shapes.products(text) == kind


def test_a_name_always_means_the_same_weights():
    found = {p.name: {file.name for file in p.iterdir()} for p in asset("models").iterdir()}
    assert found == {
        name: {INDEX, f"weights-{weights}.safetensors"} for name, weights in WEIGHTS.items()
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [("pilot-v2", {}), ("step-free", {}), ("step-free-v2", {"keep_every": 1000})],
)
def test_the_shipped_config_made_the_model(name, options):
    stored, config = Checkpoint.open(asset("models", name)).training, read_config(name, **options)
    assert Config.parse(stored["recipe"]["config"]) == config
    assert stored["step"] == config.training.steps


def test_pilot_v2_knows_brackets_side_by_side_better_than_the_pilot(pilot):
    model, sets = la.load("pilot-v2"), shapes.one_digit(200)
    assert sum(weight.numel() for weight in model.weights().values()) < 700_000
    # The card's figures, less three standard errors of a sample of this size.
    floors = {"Depth 0": 0.98, "Depth 1": 0.96, "Depth 2": 0.95, "Brackets side by side": 0.94}
    for name, floor in floors.items():
        assert accuracy(model, sets[name]) >= floor, name
    assert accuracy(pilot, sets["Brackets side by side"]) < 0.87


def test_step_free_does_two_digit_arithmetic():
    model, sets = la.load("step-free"), shapes.two_digits(150)
    assert sum(file.stat().st_size for file in asset("models", "step-free").iterdir()) < 15e6
    assert accuracy(model, sets["All"]) > 0.7
    assert accuracy(model, sets["No product"]) > 0.95
    assert accuracy(model, sets["One product of two numbers, alone"]) > 0.8


def test_step_free_v2_multiplies_by_the_sum_that_it_holds_at_the_bracket():
    model = la.load("step-free-v2")
    # The card's figure, less three standard errors of a sample of this size.
    assert accuracy(model, shapes.two_digits(150)["All"]) > 0.85
    task = la.tasks.template("({a}+{b})*{c}=", dict.fromkeys("abc", range(10, 100)))
    guess = {"variable": "a + b", "output": "value * c", "positions": 7, "untrained": False}
    swapped = la.interchange(model, task.examples(40, split="test"), layers=[0, 2], **guess)
    too_early, taught = swapped.table["value"]
    assert too_early < 0.1
    assert taught > 0.9


def test_a_misspelt_name_gets_the_nearest_shipped_one(monkeypatch):
    def missing(name, revision):
        raise la.InputError(f"{name} cannot be downloaded.")

    monkeypatch.setattr("lens_arith.models.loading.HubModel.find", missing)
    with pytest.raises(la.InputError, match="Did you mean the shipped model 'step-free'"):
        la.load("stepfree")
