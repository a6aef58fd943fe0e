"""Every command's flags. This imports nothing heavy, so that `--help` is instant."""

import argparse
import re
from typing import Any

from lens_arith import __version__


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9_]+", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def natural(text: str) -> int:
    return 0 if text == "0" else count(text)


def position(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


class _Command:
    def __init__(self, commands: Any, name: str, handler: str, purpose: str, example: str) -> None:
        self.parser = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=f"example:\n  lens-arith {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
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
        self.flag("--dtype", "float32, float16 or bfloat16 (default: float32 on a CPU)")
        self.flag(
            "--fp16",
            "short for --dtype float16",
            dest="dtype",
            action="store_const",
            const="float16",
        )
        self.flag("--revision", "a hub model's branch or commit")
        self.switch("--chat", "put prompts in the model's chat template")
        self.flag(
            "--thinking", "with --chat, set Qwen3's thinking", action=argparse.BooleanOptionalAction
        )

    def model(self) -> None:
        self.flag("--model --checkpoint", "a shipped model, a checkpoint or a hub id", "pilot")
        self.loading()
        self.flag("--eos", "an end token to score after each answer")
        self.flag("--spacing", "operators that the model knows with a space on each side")

    def analysis(self, files: bool = True) -> None:
        self.model()
        self.writes()
        if files:
            self.many(
                "--data", "files of examples (default: generated from --preset)", metavar="FILE"
            )
        self.flag("--preset", "the task to generate examples from (default: the model's own)")
        self.flag("--n", "how many examples to generate", 500, type=count)
        self.flag("--seed", "the seed", 0, type=natural)
        self.flag("--by", "a label to group by, such as depth, or answer_token")
        self.flag("--batch-size", "examples in a batch (default: chosen to fit)", type=count)

    def sites(self, default: str) -> None:
        self.flag("--site", "head, neuron, resid_post, ...", default)
        self.many("--layers --layer --ablate-layer", "only these layers", type=int)
        self.many("--heads --head --ablate-head", "only these heads", type=int)
        self.many("--neurons", "only these neurons", type=int)
        self.many("--positions", "token indices, span names or answer", type=position)
        self.switch("--per-position", "one row for each position")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lens-arith",
        description="Find out how models compute with numbers.",
        epilog="Start with: lens-arith demo --out runs/demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lens-arith {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in _training, _analyses, _studies, _integers, _sweeps:
        add(commands)
    return parser


def _training(commands: Any) -> None:
    c = _Command(commands, "data", "training:data", "Write disjoint training, validation and test files.",
                 "--num-train 1000 --num-val 100 --num-test 100 --max-depth 2 --seed 42 --out data")  # fmt: skip
    c.writes("data")
    c.flag("--preset", "pilot, step-free, addition, multiplication, ...", "pilot")
    for split, size in ("train", 1000), ("val", 100), ("test", 100):
        c.flag(f"--num-{split}", f"examples in {split}.jsonl", size, type=natural)
    c.flag("--seed", "the seed", 0, type=natural)
    c.flag("--min-depth", "the least depth of parentheses", type=natural)
    c.flag("--max-depth", "the greatest depth of parentheses", type=natural)
    for name, what in (
        ("operands", "operand"),
        ("n-operands", "operand count"),
        ("answers", "answer"),
    ):
        c.flag(
            f"--{name}",
            f"the least and greatest {what}",
            type=int,
            nargs=2,
            metavar=("LOW", "HIGH"),
        )
    c.flag("--operators", "some of +-*")
    c.flag(
        "--redundant", "the share of parenthesised expressions with a redundant pair", type=float
    )
    c.flag("--digits", "digits in each number, for addition and multiplication", type=count)

    c = _Command(commands, "train", "training:train", "Train a model, or go on training it.",
                 "--config assets/configs/pilot.yaml --seed 42 --out runs/pilot")  # fmt: skip
    c.flag("--config", "a YAML file, or a shipped config: pilot, 10m or mamba", required=True)
    c.writes(required=True)
    c.device()
    c.flag("--seed", "in place of the config's", type=natural)
    c.flag("--steps", "in place of the config's steps or epochs", type=count)
    c.flag("--batch-size", "in place of the config's", type=count)
    c.flag("--precision", "in place of the config's", choices=["fp32", "fp16", "bf16", "auto"])
    c.flag(
        "--fp16", "short for --precision fp16", dest="precision", action="store_const", const="fp16"
    )
    c.many("--snapshots", "steps at which to keep a copy of the weights", type=natural)


def _analyses(commands: Any) -> None:
    c = _Command(commands, "evaluate", "analyses:evaluate", "Score a model on examples.",
                 "--model pilot --data test.jsonl --by depth --json")  # fmt: skip
    c.analysis()
    c.flag("--metric", "accuracy or log_prob", "accuracy")
    c.many("--ablate-layer", "with --ablate-head, zero a head first", type=int, dest="layers")
    c.many("--ablate-head", "the head within each --ablate-layer", type=int, dest="heads")

    c = _Command(commands, "ablate", "analyses:ablate", "Remove each component, and see what is lost.",
                 "--model pilot --site head --by depth --out runs/ablate")  # fmt: skip
    c.analysis()
    c.sites("head")
    c.flag("--method", "zero, mean, position_mean or resample", "mean")
    c.many(
        "--reference", "files that means and donors come from (default: the data)", metavar="FILE"
    )
    c.flag("--metric", "accuracy, log_prob or kl", "accuracy")

    c = _Command(commands, "patch", "analyses:patch", "Patch activations from clean into corrupted runs.",
                 "--model pilot --change operand --site head --out runs/patch")  # fmt: skip
    c.analysis(files=False)
    c.sites("head")
    c.flag("--clean", "a file of clean examples", metavar="FILE")
    c.flag("--corrupted", "a file of corrupted examples, in the same order", metavar="FILE")
    c.many("--data", "or files of expressions, each to be corrupted by --change", metavar="FILE")
    c.flag("--change", "operand, operator or parentheses", "operand")
    c.flag("--metric", "logit_diff, accuracy, log_prob or kl", "logit_diff")
    c.flag(
        "--normalize",
        "rescale from 0 (corrupted) to 1 (clean)",
        True,
        action=argparse.BooleanOptionalAction,
    )

    c = _Command(commands, "probe", "analyses:probe", "Fit linear probes, beside their controls.",
                 "--model pilot --label char_depth --out runs/probe")  # fmt: skip
    c.analysis()
    c.sites("resid_post")
    c.many("--train", "files to fit on (default: half of the data)", metavar="FILE")
    c.flag("--label", "the label to read", "char_depth")
    c.flag("--pool", "mean or last", "mean")
    c.flag("--kind", "what an integer label is", choices=["class", "quantity"])
    c.flag(
        "--untrained", "also probe an untrained model", True, action=argparse.BooleanOptionalAction
    )

    c = _Command(commands, "attention", "analyses:attention", "Draw attention patterns as a page.",
                 '--model pilot --prompt "(3+4)*5=" --out runs/attention')  # fmt: skip
    c.model()
    c.writes("runs/attention")
    c.flag("--prompt", "the text; write --prompt=-3+4= if it starts with a dash", required=True)
    c.many("--layers --layer", "only these layers", type=int)
    c.many("--heads --head", "only these heads", type=int)


def _studies(commands: Any) -> None:
    c = _Command(commands, "demo", "studies:demo", "Run the arithmetic study: ablate, probe and patch.",
                 "--out runs/demo")  # fmt: skip
    c.model()
    c.writes("runs/demo")
    c.many(
        "--data",
        "files of flat, parenthesised and deeper expressions (default: generated)",
        metavar="FILE",
    )
    c.flag("--n", "how many examples to generate for each set", 600, type=count)
    c.flag("--seed", "the seed", 0, type=natural)

    c = _Command(commands, "rounding", "studies:rounding", "Probe language models for nearness to a round number.",
                 "--model EleutherAI/pythia-70m --task near-10 --out runs/rounding")  # fmt: skip
    c.many(
        "--model",
        "hub ids, folders, or the presets qwen3-thinking, qwen3-instruct, dream, mamba-1.4b and mamba-2.8b",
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


def _integers(commands: Any) -> None:
    c = _Command(commands, "embed", "integers:embed", "Learn vectors for integers from sequences, and test them.",
                 "--corpus stripped.gz --method lsa --out runs/lsa")  # fmt: skip
    c.flag(
        "--corpus",
        "a file, a folder of b-files, or oeis to download it (default: a small generated one)",
    )
    c.flag(
        "--method",
        "how the vectors are made",
        "lsa",
        choices=["lsa", "skipgram", "fasttext", "lstm", "transformer", "masked", "model", "file"],
    )
    c.writes(required=True)
    c.flag("--dim", "dimensions (default: 100)", type=count)
    c.flag("--min-count", "keep integers that occur this often (default: 3)", type=count)
    c.flag(
        "--top-k",
        "keep only the commonest (default: 4096 for neural methods and model)",
        type=count,
    )
    c.flag(
        "--unknown",
        "other integers become UNK, or are built from digits (default: unk)",
        choices=["unk", "digits"],
    )
    c.flag("--epochs", "for skipgram and fasttext (default: 3)", type=count)
    c.flag("--steps", "for lstm, transformer and masked (default: 1500)", type=count)
    c.flag("--model", "for --method model: a hub id or folder")
    c.flag(
        "--layer", "for --method model: the block whose output is read (default: 0)", type=natural
    )
    c.flag("--pool", "for --method model (default: last)", choices=["last", "mean"])
    c.flag("--vectors", "for --method file: word2vec or GloVe text", metavar="FILE")
    c.flag("--completions", "held-out sequences to complete", 3000, type=count, metavar="N")
    c.switch("--export", "also write vectors.txt, in word2vec's text format")
    c.flag("--seed", "the seed", 0, type=natural)
    c.device()

    def use(name: str, purpose: str, example: str) -> _Command:
        c = _Command(commands, name, f"integers:{name}", purpose, f"runs/lsa {example}")
        c.flag("run", "the --out of `embed`")
        return c

    c = use(
        "neighbours", "Find the integers nearest to some, or grow the classic sets.", "2 3 5 --k 10"
    )
    c.flag(
        "integers",
        "the seeds (default: test primes, squares, powers of two and Fibonacci numbers)",
        nargs="*",
    )
    c.flag("--k", "how many", 10, type=count)
    c = use("complete", "Guess the next term of a sequence.", "1 2 3 4 --k 5")
    c.flag("integers", "the terms so far", nargs="*")
    c.flag("--file", "or a table with the columns Prompt and Gold answer")
    c.flag("--k", "how many guesses", 5, type=count)
    c = use("analogy", "A is to B as C is to what?", "2 4 3 --options 5 6 9")
    c.flag("integers", "A, B and C", nargs="*")
    c.many("--options", "choose among these (default: any integer)")
    c.flag("--file", "or a table with the columns a, b, c, Gold answer and Incorrect option 1 to 4")
    c = use(
        "classify",
        "Classify sequences by the mean of their terms' vectors.",
        "--keywords prime triangle",
    )
    c.many("--keywords", "for each, tell the sequences that have it in their name")
    c.flag("--labels", "or a table with the columns id and label", metavar="FILE")

    c = _Command(commands, "compare", "integers:compare", "Set several runs of `embed` side by side.",
                 "runs/lsa runs/fasttext --out runs/compare")  # fmt: skip
    c.flag("runs", "the --out of each", nargs="+")
    c.writes()


def _sweeps(commands: Any) -> None:
    c = _Command(commands, "sweep", "sweeps:sweep", "Run a grid of analyses, or go on with one.",
                 "assets/sweeps/heads.yaml --out runs/heads")  # fmt: skip
    c.flag("file", "a YAML file, or the name of a shipped sweep such as heads")
    c.writes()
    c.device()
    c.switch("--dry-run", "list the jobs, and run none")
    c.switch("--csv", "also write results.csv")
    c.flag("--workers", "run on this many local Dask workers", type=count, metavar="N")
    c.flag("--scheduler", "run on the Dask cluster at this address", metavar="ADDRESS")

    c = _Command(
        commands, "report", "sweeps:report", "Draw a sweep's results as report.html.", "runs/heads"
    )
    c.flag("folder", "the sweep's --out")
