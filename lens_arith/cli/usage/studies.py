"""The flags of `demo` and `rounding`."""

import argparse
from typing import Any

from lens_arith.cli.usage.flags import Command, count, natural


def add(commands: Any) -> None:
    c = Command(
        commands,
        "demo",
        "studies:demo",
        "Run the arithmetic study: ablate, probe and patch.",
        "--out runs/demo",
    )
    c.model()
    c.writes("runs/demo")
    c.many(
        "--data",
        "files of flat, parenthesised and deeper expressions (default: generated)",
        metavar="FILE",
    )
    c.flag("--n", "how many examples to generate for each set", 600, type=count)
    c.flag("--seed", "the seed", 0, type=natural)

    c = Command(
        commands,
        "rounding",
        "studies:rounding",
        "Probe language models for nearness to a round number.",
        "--model EleutherAI/pythia-70m --task near-10 --out runs/rounding",
    )
    c.many(
        "--model",
        "hub ids, folders, or the presets qwen3-thinking, qwen3-instruct, dream, mamba-1.4b and "
        "mamba-2.8b",
        required=True,
    )
    c.loading()
    c.writes("runs/rounding")
    c.flag(
        "--task",
        "near-10, near-5 (any multiple of 5), near-5-digit (a last digit near 5), or near-N",
        "near-10",
    )
    c.flag("--base", "in place of the task's", type=count)
    c.flag(
        "--near-threshold --threshold", "the greatest distance that counts as near", 1, type=natural
    )
    c.flag("--train-n", "training examples", 4000, type=count)
    c.flag("--val-n", "examples in each of the two evaluation sets", 1500, type=count)
    c.flag("--max-number", "the greatest number", 9999, type=count)
    c.flag("--batch-size", "examples in a batch (default: chosen to fit)", type=count)
    c.flag(
        "--max-len", "refuse a sentence with more tokens (default: the model's context)", type=count
    )
    c.flag(
        "--site", "what to probe in each layer: resid_post, mlp_out, mixer_out, ...", "resid_post"
    )
    c.flag("--layer-stride", "probe every k-th layer", 1, type=count)
    c.flag(
        "--pool",
        "best is the one that does better on validation",
        "best",
        choices=["best", "mean", "last"],
    )
    c.flag(
        "--solver",
        "converged logistic regression, or streaming SGD",
        "logistic",
        choices=["logistic", "sgd"],
    )
    c.flag("--sgd-passes", "passes of the SGD solver over the data", 1, type=count)
    c.flag(
        "--words-and",
        "write 123 as one hundred and twenty three",
        True,
        action=argparse.BooleanOptionalAction,
    )
    c.flag("--templates", "a file of training sentences, one a line, each with {n}", metavar="FILE")
    c.flag("--paraphrases", "a file of other sentences to evaluate on", metavar="FILE")
    c.flag(
        "--untrained",
        "also probe an untrained model, which doubles the time",
        False,
        action=argparse.BooleanOptionalAction,
    )
    c.flag(
        "--store",
        "the folder of activations, to share between runs (default: OUT/activations)",
        metavar="DIR",
    )
    c.flag("--seed", "the seed", 0, type=natural)
