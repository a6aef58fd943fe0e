"""The flags of the single analyses."""

import argparse
from typing import Any

from lens_arith.cli.usage.flags import Command, count


def add(commands: Any) -> None:
    c = Command(
        commands,
        "evaluate",
        "analyses:evaluate",
        "Score a model on examples.",
        "--model pilot --data test.jsonl --by depth --json",
    )
    c.analysis()
    c.flag("--metric", "accuracy or log_prob", "accuracy")
    c.many("--ablate-layer", "with --ablate-head, zero a head first", type=int, dest="layers")
    c.many("--ablate-head", "the head within each --ablate-layer", type=int, dest="heads")

    c = Command(
        commands,
        "ablate",
        "analyses:ablate",
        "Remove each component, and see what is lost.",
        "--model pilot --site head --by depth --out runs/ablate",
    )
    c.analysis()
    c.sites("head")
    c.flag("--method", "zero, mean, position_mean or resample", "mean")
    c.many(
        "--reference", "files that means and donors come from (default: the data)", metavar="FILE"
    )
    c.flag("--metric", "accuracy, log_prob or kl", "accuracy")

    c = Command(
        commands,
        "patch",
        "analyses:patch",
        "Patch activations from clean into corrupted runs.",
        "--model pilot --change operand --site head --out runs/patch",
    )
    c.analysis(pairs=True)
    c.sites("head")
    c.flag("--metric", "logit_diff, accuracy, log_prob or kl", "logit_diff")
    c.flag(
        "--normalize",
        "rescale from 0 (corrupted) to 1 (clean)",
        True,
        action=argparse.BooleanOptionalAction,
    )

    c = Command(
        commands,
        "probe",
        "analyses:probe",
        "Fit linear probes, beside their controls.",
        "--model pilot --label char_depth --out runs/probe",
    )
    c.analysis(train=True)
    c.sites("resid_post")
    c.flag("--label", "the label to read", "char_depth")
    c.flag("--pool", "mean or last", "mean")
    c.flag("--kind", "what an integer label is", choices=["class", "quantity", "digits"])
    c.flag("--base", "the base of those digits (default: 10)", type=int)
    c.flag(
        "--per-character",
        "whether a list label has a value for each character (default: judged by its length)",
        action=argparse.BooleanOptionalAction,
    )
    c.flag(
        "--untrained", "also probe an untrained model", True, action=argparse.BooleanOptionalAction
    )

    c = Command(
        commands,
        "attention",
        "analyses:attention",
        "Draw attention patterns as a page.",
        '--model pilot --prompt "(3+4)*5=" --out runs/attention',
    )
    c.model()
    c.writes("runs/attention")
    c.flag("--prompt", "the text; write --prompt=-3+4= if it starts with a dash", required=True)
    c.many("--layers --layer", "only these layers", type=int)
    c.many("--heads --head", "only these heads", type=int)

    c = Command(
        commands,
        "circuit",
        "analyses:circuit",
        "Find a small set of components that does the task.",
        '--template "({a}+{b})*{c}=" --field a=1..9 b=1..9 c=1..9 --search mask --per-position '
        "--method position_mean --out runs/circuit",
    )
    c.analysis(train=True, by=False)
    c.pairs(None)
    c.many("--site", "the kinds of unit: head, mlp_out, neuron or edge (default: head and mlp_out)")
    c.flag(
        "--search",
        "how to rank the units (default: greedy)",
        choices=["greedy", "gradient", "mask"],
    )
    c.positions("each position of a unit is a unit of its own")
    c.flag("--steps", "a gradient's runs, or a mask's steps of learning", type=count)
    c.flag("--share", "how much of the performance to keep", 0.9, type=float)
    c.flag("--method", "how the others are ablated: zero, mean, position_mean or resample", "mean")
    c.flag("--metric", "accuracy, log_prob or kl; with pairs, logit_diff too", "accuracy")

    # Its flags come from the registry, which imports torch, so its words are parsed later. No word
    # can start with a null, so none is taken for a flag here.
    summary = "Run any analysis, your own too. With no name, list them."
    general = commands.add_parser("run", help=summary, add_help=False, prefix_chars="\0")
    general.add_argument("words", nargs=argparse.REMAINDER)
    general.set_defaults(handler="general:run")
