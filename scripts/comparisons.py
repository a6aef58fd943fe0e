"""Print the figures that docs/findings-training.md and docs/comparing.md quote.

    python scripts/comparisons.py runs/comparisons seeds --figures docs/figures
    python scripts/comparisons.py runs/comparisons faults language

A model or a result that is already in the folder is not made again.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import lens_arith as la
from lens_arith.report.charts import lines

SEEDS = 1, 2
SHORT_PILOT = {
    "model": {"d_model": 128, "num_layers": 4, "num_heads": 4, "d_ff": 384, "max_seq_len": 32},
    "data": {"preset": "pilot", "task": {"n_operands": [2, 3], "depth": [0, 1]}},
    "training": {
        "steps": 2000,
        "batch_size": 128,
        "precision": "bf16",
        "compile": False,
        "eval_interval": 200,
        "optimizer": {
            "name": "muon",
            "lr": 1.5e-3,
            "weight_decay": 0.1,
            "betas": [0.9, 0.99],
            "warmup_steps": 100,
            "decay_share": 0.5,
        },
    },
}
DIGITS = dict.fromkeys("abc", range(1, 10))
BRACKET = la.tasks.template("({a}+{b})*{c}=", DIGITS, where="10 <= answer <= 99")
# A model, a hook, and the token with any head. In (a+b)*c=, the ) is token 5, c is 7, and = is 8.
FAULTS = [
    ("pilot-v2", "blocks.0.hook_mlp_out", (5,)),
    ("pilot-v2", "blocks.1.attn.hook_z", (7, 3)),
    ("pilot-v2", "blocks.1.hook_mlp_out", (7,)),
    ("pilot", "blocks.2.attn.hook_z", (8, 0)),
    ("pilot", "blocks.0.hook_mlp_out", (8,)),
    ("pilot-v2", "blocks.2.hook_mlp_out", (8,)),
]


def kept(folder: Path, name: str, make: Callable[[], la.Result]) -> la.Result:
    path = folder / "results" / f"{name}.json"
    if not path.exists():
        make().save(path)
    return la.load_result(path)


def show(title: str, table: Any, *columns: str) -> None:
    print(f"\n## {title}\n{table[list(columns)].round(3).to_string(index=False)}", flush=True)


def moved_by_one(value: tuple[int, int], a: int, b: int, c: int) -> int | None:
    """The pilot's layer 0 brings the sum's parity, so another parity moves the sum by one."""
    source_sum, source_c = value
    if source_c == c and (source_sum - a - b) % 2:
        return (a + b + (1 if source_sum > a + b else -1)) * c
    return None


def with_another(fields: str) -> Callable[..., int | None]:
    """Only `unchanged` is wanted of this hypothesis, so its prediction is out of reach."""

    def output(value: tuple[int, ...], a: int, b: int, c: int) -> int | None:
        changed = {name for name, x, y in zip("abc", value, (a, b, c), strict=True) if x != y}
        return (value[0] + value[1]) * value[2] + 100 if changed <= set(fields) else None

    return output


def parity_right(model: Any, examples: list[la.Example]) -> la.Result:
    """Given the tens, is the units digit that the model writes odd or even as it should be?"""
    digits = model.tokenizer.convert_tokens_to_ids(list("0123456789"))

    def has_parity(logits: torch.Tensor, batch: Any, baseline: Any) -> torch.Tensor:
        answers = torch.tensor([int(example.answer) for example in batch])
        return ((logits[:, 1, digits].argmax(-1).cpu() - answers) % 2 == 0).float()

    has_parity.bounds = 0, 1
    return la.evaluate(model, examples, metric=has_parity)


def seeds(folder: Path) -> Any:
    runs = {f"seed-{seed}": folder / f"seed-{seed}" for seed in SEEDS}
    for seed, run in zip(SEEDS, runs.values(), strict=True):
        la.train(SHORT_PILOT, out=run, seed=seed, keep_log=23)
    finals = {"pilot": "pilot", "pilot-v2": "pilot-v2", **runs}
    examples = BRACKET.examples(200)
    held_out = BRACKET.examples(split="test") + BRACKET.examples(split="val")
    swapping = {"sources": BRACKET.examples(), "untrained": False}
    parity = {"variable": lambda a, b, c: (a + b, c), "output": moved_by_one, **swapping}
    parity |= {"site": "attn_out", "positions": -1}
    closing = {"variable": "a + b", "output": "value * c", "positions": 5, **swapping}
    outputs = {"another c": with_another("c"), "another bracket": with_another("ab")}
    fetching = {"variable": dict.fromkeys(outputs, lambda a, b, c: (a, b, c)), "output": outputs}
    fetching |= {"site": "head", "positions": -1, **swapping}

    def compared(name: str, *arguments: Any, **options: Any) -> la.Result:
        return kept(folder, name, partial(la.compare, *arguments, **options))

    interval = "value", "low", "high", "n"
    table = compared("accuracy", la.evaluate, finals, held_out).table
    show("Held-out accuracy", table, "model", *interval)
    table = compared("parity", la.interchange, finals, examples, **parity).table
    show("Attention at = moves the sum by one", table, "model", "layer", *interval, "baseline")
    table = compared("closing", la.interchange, finals, examples, **closing).table
    show("The stream at ) carries the sum", table, "model", "layer", *interval)
    table = compared("fetching", la.interchange, finals, examples, **fetching).table
    table = table.sort_values("unchanged").groupby(["model", "hypothesis"]).head(2)
    table = table.sort_values(["model", "hypothesis"], kind="stable")
    survives = "unchanged", "unchanged_low", "unchanged_high"
    show("The heads that fetch", table, "model", "hypothesis", "layer", "head", *survives)

    for pair in ("pilot", "pilot-v2"), ("pilot", "seed-1"), ("pilot", "seed-2"), tuple(runs):
        models = [la.load(finals[name]) for name in pair]
        matching = partial(la.match, *models, BRACKET.examples(), positions=-1)
        table = kept(folder, "-with-".join(pair), matching).table
        table = table[table["matched"] | (table["site"] == "mlp_out")]
        partner = "partner_site", "partner_layer", "partner_head", "untrained", "matched"
        show(" with ".join(pair), table, "site", "layer", "head", *interval[:3], *partner)

    odd = [example for example in examples if example.labels["c"] % 2]
    curves = []
    for name, run in runs.items():
        steps = {step: la.load(path) for step, path in la.checkpoints(run).items() if step > 20}
        digits = compared(f"{name}-digits", la.evaluate, steps, examples, by="answer_digit").table
        tables = {
            "tens digit": digits[digits["answer_digit"] == 1],
            "units digit": digits[digits["answer_digit"] == 0],
            "parity, where c is odd": compared(f"{name}-odd", parity_right, steps, odd).table,
            "layer 0 moves the sum by one": compared(
                f"{name}-parity", la.interchange, steps, examples, layers=0, **parity
            ).table,
        }
        for title, table in tables.items():
            show(f"{name}: {title}", table, "model", *interval)
            curves.append(table.assign(step=table["model"].astype(str), seed=name, measure=title))

        # With the final model first, each of its parts has a row at every step.
        forming = partial(la.match, steps[max(steps)], examples=examples, positions=-1)
        table = compared(f"{name}-forming", forming, steps).table
        late_to_early = table[::-1].groupby(["site", "layer", "head"], dropna=False)
        lasting = table[late_to_early["matched"].cummin().sort_index()]
        firsts = lasting.drop_duplicates(["site", "layer", "head"])
        columns = "model", "site", "layer", "head", *interval[:3], "untrained"
        show(f"{name}: the step from which each final part has a match", firsts, *columns)
    words = {"title": "How two short runs learn (a+b)*c", "unit": "share of prompts"}
    keys = {"x": ["step"], "series": ["measure"], "facets": ["seed"]}
    return lines(pd.concat(curves, ignore_index=True), **keys, **words, percent=True)


def with_fault(name: str, hook: str, index: tuple[int, ...]) -> Any:
    """Wherever a is 3, one part's output at one token is inverted and doubled."""
    model = la.load(name)
    three = model.W_E[model.to_single_token("3")]
    seen = {}

    def note(stream: torch.Tensor, hook: Any) -> None:
        seen["a is 3"] = (stream[:, 2] == three).all(-1)

    def invert(output: torch.Tensor, hook: Any) -> torch.Tensor:
        output[seen["a is 3"], *index] *= -2
        return output

    model.add_hook("blocks.0.hook_resid_pre", note)
    model.add_hook(hook, invert)
    return model


def faults(folder: Path) -> None:
    for number, fault in enumerate(FAULTS):
        diagnosing = partial(la.diagnose, with_fault(*fault), BRACKET.examples())
        print(f"\n## {fault}\n{kept(folder, f'fault-{number}', diagnosing).summary()}", flush=True)


def language(folder: Path) -> None:
    numbers = dict.fromkeys("ab", range(10, 100))
    text = "What is {a} + {b}?\n{a} + {b} = "
    task = la.tasks.template(text, numbers, answer="a + b", where="a + b < 100")
    model = la.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    diagnosing = partial(la.diagnose, model, task.examples(160), positions=-1)
    print(kept(folder, "language", diagnosing).summary())


def main(description: str, *parts: Callable[[Path], Any]) -> None:
    """Run the parts that the command line names. Each may return its figure."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=by_name)
    parser.add_argument("--figures", type=Path, help="the folder to draw them in")
    arguments = parser.parse_args()
    for name in arguments.names:
        figure = by_name[name](arguments.folder)
        if figure and arguments.figures:
            la.save_figure(figure, arguments.figures / f"{name}.png", width=800)


if __name__ == "__main__":
    main(__doc__, seeds, faults, language)
