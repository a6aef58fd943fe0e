"""The flags of `embed`, and of the commands that use its vectors."""

from typing import Any

from lens_arith.cli.usage.flags import Command, count, natural


def add(commands: Any) -> None:
    c = Command(
        commands,
        "embed",
        "integers:embed",
        "Learn vectors for integers from sequences, and test them.",
        "--corpus stripped.gz --method lsa --out runs/lsa",
    )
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
    c.flag("--steps", "for lstm, transformer and masked (default: 600)", type=count)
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
    c.plugins()

    def use(name: str, purpose: str, example: str) -> Command:
        c = Command(commands, name, f"integers:{name}", purpose, f"runs/lsa {example}")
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

    c = Command(
        commands,
        "compare",
        "integers:compare",
        "Set several runs of `embed` side by side.",
        "runs/lsa runs/fasttext --out runs/compare",
    )
    c.flag("runs", "the --out of each", nargs="+")
    c.writes()
