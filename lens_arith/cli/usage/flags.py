"""A command's parser, and the flags that commands share."""

import argparse
import re
from typing import Any


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9_]+", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def natural(text: str) -> int:
    return 0 if text == "0" else count(text)


def position(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


class Command:
    def __init__(self, commands: Any, name: str, handler: str, purpose: str, example: str) -> None:
        self.parser = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.parser.epilog = f"example:\n  {self.parser.prog} {example}"
        self.parser.set_defaults(handler=handler)
        self.switch("--json", "print the summary table as a list of records")

    def flag(self, names: str, help: str, default: Any = None, **more: Any) -> None:
        shown = help if default is None else f"{help} (default: %(default)s)"
        self.parser.add_argument(*names.split(), help=shown, default=default, **more)

    def switch(self, names: str, help: str) -> None:
        self.parser.add_argument(*names.split(), help=help, action="store_true")

    def many(self, names: str, help: str, **more: Any) -> None:
        self.flag(names, help, nargs="+", action="extend", **more)

    def writes(self, default: str | None = None, *, required: bool = False) -> None:
        self.flag(
            "--out --output-dir",
            "the folder for results and report.html",
            default,
            required=required,
            metavar="DIR",
        )
        self.switch("--force", "replace what an earlier run left there")

    def device(self) -> None:
        self.flag("--device", "cpu, cuda, cuda:1, ... (default: cuda if there is one)")
        self.switch("--gpu-only", "stop if there is no GPU")

    def loading(self) -> None:
        self.device()
        self.flag("--dtype", "float32, float16 or bfloat16 (default: float32 where it fits)")
        self.flag(
            "--fp16",
            "short for --dtype float16",
            dest="dtype",
            action="store_const",
            const="float16",
        )
        self.flag("--revision", "a hub model's branch or commit")
        self.plugins()
        self.flag("--bos", "a start token that the tokenizer does not add itself")
        self.switch("--chat", "put prompts in the model's chat template")
        self.flag(
            "--thinking", "with --chat, set Qwen3's thinking", action=argparse.BooleanOptionalAction
        )

    def model(self) -> None:
        self.flag("--model --checkpoint", "a shipped model, a checkpoint or a hub id", "pilot")
        self.loading()
        self.flag("--eos", "an end token to score after each answer")
        self.flag("--spacing", "operators that the model knows with a space on each side")

    def plugins(self) -> None:
        self.flag(
            "--plugin",
            "run this Python file first, for its analyses and families; may be repeated",
            action="append",
            metavar="FILE",
        )

    def pairs(self, change: str | None) -> None:
        self.flag("--clean", "a file of clean examples", metavar="FILE")
        self.flag("--corrupted", "a file of corrupted ones, in the same order", metavar="FILE")
        self.flag("--pairs", "or one file with both, as read_pairs takes it", metavar="FILE")
        self.flag("--change", "operand, operator or parentheses; or a template's field", change)

    def model_and_data(self, *, pairs: bool = False, train: bool = False) -> None:
        self.model()
        self.writes()
        data = "files of examples (default: generated from --preset)"
        if pairs:
            self.pairs("operand")
            data = "in place of --clean and --corrupted, expressions to corrupt by --change"
        self.many("--data", data, metavar="FILE")
        if train:
            self.many("--train", "files to fit on (default: half of the data)", metavar="FILE")
        self.flag("--preset", "the task to generate examples from (default: the model's own)")
        self.flag("--template", 'or a prompt with fields, such as "({a}+{b})*{c}="')
        self.many("--field", "the template's values: a=1..9, or name=Ann,Bo", metavar="NAME=VALUES")
        self.flag(
            "--answer", 'its answer, such as "(a + b) %% 7" (default: computed)', metavar="FORMULA"
        )
        self.flag("--where", 'which of its examples to keep, such as "a < b"', metavar="FORMULA")
        self.flag("--n", "how many examples to generate", 500, type=count)
        self.flag("--seed", "the seed", 0, type=natural)

    def analysis(self, *, pairs: bool = False, train: bool = False, by: bool = True) -> None:
        self.model_and_data(pairs=pairs, train=train)
        if by:
            self.many("--by", "labels to group by, such as depth; answer_token or answer_digit")
        self.flag("--batch-size", "examples in a batch (default: chosen to fit)", type=count)

    def sites(self, default: str) -> None:
        self.flag("--site", "head, neuron, resid_post, ...", default)
        self.many("--layers --layer --ablate-layer", "only these layers", type=int)
        self.many("--heads --head --ablate-head", "only these heads", type=int)
        self.many("--neurons", "only these neurons", type=int)
        self.positions("one row for each position")

    def positions(self, apart: str) -> None:
        self.many("--positions", "token indices, span names or answer", type=position)
        self.switch("--per-position", apart)
