"""Print the figures that docs/findings-products.md quotes.

    python scripts/products.py runs/products products chaining --figures docs/figures
    python scripts/products.py runs/products teaching --figures docs/figures

`teaching` compares the checkpoints of two runs in the folder, `taught` and `control`. A result that
is already in the folder is not made again.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from comparisons import kept, main, show

import lens_arith as la
from lens_arith.report.charts import lines
from lens_arith.report.wording import quote

MODELS = ["step-free", "step-free-v2"]
WHOLE_TASK = "whole task"
SHAPES = "a*b", "a*b+c", "(a+b)*c", "a*b+c*d", "a*b*c"
# A shape, the factor that it must compute, and the token after that factor.
FACTORS = ("(a+b)*c", "a + b", 7), ("a*b*c", "a * b", 6)
INTERVAL = "value", "low", "high"
CHANGE = "change", "change_low", "change_high"


def template_of(shape: str, **options: Any) -> Any:
    text = "".join(f"{{{sign}}}" if sign.isalpha() else sign for sign in shape)
    fields = dict.fromkeys(filter(str.isalpha, shape), range(10, 100))
    return la.tasks.template(f"{text}=", fields, **options)


def held_out(name: str) -> list[la.Example]:
    """The prompts of a shape, or of the whole task. Every table scores the same ones."""
    if name == WHOLE_TASK:
        return la.tasks.arithmetic(4000, preset="step-free", split="test")
    return template_of(name).examples(400, split="test")


def products(folder: Path) -> Any:
    model = la.load("step-free")
    by_digit = {}
    for index, shape in enumerate(SHAPES):
        test = held_out(shape)
        found = kept(folder, f"diagnosis-{index}", partial(la.diagnose, model, test))
        wrong = found.per_example.query("finding == 'wrong' and value == 1")
        errors = np.abs(wrong["wrote"].astype(int) / wrong["answer"].astype(int) - 1)
        print(f"\n## {shape}\n{found.summary()}")
        print("The error's quartiles, in percent:", np.quantile(100 * errors, [0.25, 0.5, 0.75]))
        scoring = partial(la.evaluate, model, test, by="answer_digit")
        by_digit[shape] = kept(folder, f"digits-{index}", scoring)
        print(*(quote(row) for row in by_digit[shape].table.to_dict("records")), sep=" | ")

    # Is each step solved alone, on the very numbers on which the two together fail?
    test = template_of("(a+b)*c", where="a + b < 100").examples(400, split="test")
    numbers = [[example.labels[name] for name in "abc"] for example in test]
    sums = [la.Example(f"{a}+{b}=", a + b) for a, b, _ in numbers]
    written = [la.Example(f"{a + b}*{c}=", (a + b) * c) for a, b, c in numbers]
    for name, examples in {"sum": sums, "product": written, "both": test}.items():
        print(name, kept(folder, name, partial(la.evaluate, model, examples)).summary())

    # Which digits of the first step can be read where it ends, and at the =?
    for name, shape, step, where, positions in (
        ("sum", "(a+b)*c", "a + b", "a + b < 100", [7, -1]),
        ("product", "a*b*c", "a * b", "a * b >= 1000", [5, -1]),
    ):
        labels = {"units": f"({step}) % 10", "tens": f"({step}) // 10 % 10"}
        task = template_of(shape, where=where, labels=labels)
        data = task.examples(800, split="train"), task.examples(300, split="test")
        for label in labels:
            options = {"label": label, "kind": "class", "untrained": False}
            options |= {"positions": positions, "per_position": True}
            probing = partial(la.probe, model, *data, **options)
            print(shape, label, kept(folder, f"{name}-{label}", probing).summary())
    title = "Each digit of the answer, given the right digits before it"
    places = ["units", "tens", "hundreds", "thousands", "ten thousands", "hundred thousands"]
    figure = la.plot(by_digit, x="answer_digit", title=title)
    return figure.update_xaxes(title="", tickvals=list(range(len(places))), ticktext=places)


def chaining(folder: Path) -> None:
    """Is the taught model better, and does its answer follow the factor that it was taught?"""
    for index, name in enumerate([WHOLE_TASK, *SHAPES]):
        test = held_out(name)
        both = kept(folder, f"better-{index}", partial(la.compare, la.evaluate, MODELS, test))
        show(name, both.table, "model", *INTERVAL, *CHANGE)
    for index, (shape, factor, position) in enumerate(FACTORS):
        test = held_out(shape)
        guess = {"variable": factor, "output": "value * c", "positions": position}
        swapping = partial(la.compare, la.interchange, MODELS, test, **guess)
        table = kept(folder, f"factor-{index}", swapping).table
        title = f"{shape}: the stream after {factor}, from another prompt"
        show(title, table, "model", "layer", *INTERVAL, "baseline", "untrained", "unchanged")


def teaching(folder: Path) -> Any:
    """Is the gain due to the auxiliary loss, or to the larger model and its curriculum?"""
    runs = {name: la.checkpoints(folder / name) for name in ("control", "taught")}
    curves = []
    for index, name in enumerate([WHOLE_TASK, "(a+b)*c"]):
        test = held_out(name)
        for step in sorted(runs["control"].keys() & runs["taught"].keys()):
            pair = {run: steps[step] for run, steps in runs.items()}
            comparing = partial(la.compare, la.evaluate, pair, test)
            table = kept(folder, f"teaching-{index}-{step}", comparing).table
            curves.append(table.assign(step=step, prompts=name))
    table = pd.concat(curves, ignore_index=True)
    show("With the loss and without", table, "prompts", "step", "model", *INTERVAL, *CHANGE)
    words = {"title": "One config, with the auxiliary loss and without", "unit": "answers right"}
    return lines(table, x=["step"], series=["model"], facets=["prompts"], **words, percent=True)


if __name__ == "__main__":
    main(__doc__, products, chaining, teaching)
