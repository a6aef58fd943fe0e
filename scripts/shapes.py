"""Print the tables of docs/models.md: each shipped model's accuracy by the shape of expression.

    python scripts/shapes.py [--n 2000] [--only pilot step-free] [--model runs/mine]

A gap in a task's generator is also a gap in any test that draws from it. So the trees are listed
and the answers computed here, and only the held-out split is taken from lens_arith.
"""

import argparse
import ast
import operator
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any, NamedTuple

import pandas as pd

import lens_arith as la
from lens_arith.errors import InputWarning
from lens_arith.stats.intervals import wilson
from lens_arith.tasks.base import split_of

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
Span = tuple[int, int]
Sets = dict[str, list[str]]


class Tree(NamedTuple):
    operands: int
    pairs: tuple[Span, ...]
    """For each pair of parentheses, its first and last operand."""

    @property
    def depth(self) -> int:
        return max(sum(a <= i <= b for a, b in self.pairs) for i in range(self.operands))

    @property
    def side_by_side(self) -> bool:
        return any(left[1] < right[0] for left, right in combinations(self.pairs, 2))

    def write(self, numbers: Sequence[int], signs: Sequence[str]) -> str:
        opens, closes = (Counter(pair[end] for pair in self.pairs) for end in (0, 1))
        return "".join(
            f"{'(' * opens[i]}{number}{')' * closes[i]}{sign}"
            for i, (number, sign) in enumerate(zip(numbers, [*signs, ""], strict=True))
        )


def trees(most_operands: int, depths: Sequence[int]) -> list[Tree]:
    """Every choice of pairs that do not cross, with doubled and redundant ones."""
    chosen = (
        Tree(n, pairs)
        for n in range(2, most_operands + 1)
        for count in range(max(depths) * (n // 2) + 1)
        for pairs in combinations_with_replacement(combinations(range(n), 2), count)
        if not any(a < c <= b < d for (a, b), (c, d) in combinations(pairs, 2))
    )
    return [tree for tree in chosen if tree.depth in depths]


def syntax(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def value(node: Any) -> int:
    if isinstance(node, ast.Constant):
        return node.value
    return OPERATIONS[type(node.op)](value(node.left), value(node.right))


def draw(
    shapes: Sequence[Tree],
    n: int,
    largest: int,
    *,
    weights: Sequence[float] | None = None,
    where: Callable[[str], bool] = lambda text: True,
) -> list[str]:
    """`n` distinct held-out expressions, with operands from 1 to `largest`."""
    rng, found = random.Random(0), {}
    for _ in range(2000):
        for tree in rng.choices(shapes, weights, k=n):
            numbers = rng.choices(range(1, largest + 1), k=tree.operands)
            text = tree.write(numbers, rng.choices("+-*", k=tree.operands - 1))
            if split_of(text) == "test" and where(text):
                found[text] = None
            if len(found) == n:
                return list(found)
    raise SystemExit(f"Only {len(found)} such held-out expressions were found. Lower --n.")


def one_digit(n: int) -> Sets:
    """Each tree of a row is drawn as often as any other, so most have five operands."""

    def fits(text: str) -> bool:
        return abs(value(syntax(text))) <= 99

    def product_of_sums(text: str) -> bool:
        return text[5] == "*" and text.count("*") == 1 and fits(text)

    seen = trees(5, [0, 1, 2])
    return {
        **{
            f"Depth {depth}": draw([t for t in seen if t.depth == depth], n, 9, where=fits)
            for depth in range(3)
        },
        "Brackets side by side": draw([t for t in seen if t.side_by_side], n, 9, where=fits),
        "`(a±b)*(c±d)`": draw([Tree(4, ((0, 1), (2, 3)))], n // 4, 9, where=product_of_sums),
        "Depth 3, never trained on": draw(trees(5, [3]), n, 9, where=fits),
    }


def products(text: str) -> str:
    found = [n for n in ast.walk(syntax(text)) if isinstance(getattr(n, "op", None), ast.Mult)]
    if len(found) != 1:
        return {0: "No product", 2: "Two products", 3: "Three products"}[len(found)]
    if not all(isinstance(factor, ast.Constant) for factor in (found[0].left, found[0].right)):
        return "One product, with a sum or difference as a factor"
    signs = [character for character in text if character in "+-*"]
    place = "alone" if len(signs) == 1 else "first" if signs[0] == "*" else "later"
    return f"One product of two numbers, {place}"


def two_digits(n: int) -> Sets:
    """Operand counts and depths are drawn evenly, and then a tree. One sample is divided up."""

    def evenly(depths: Sequence[int], size: int) -> list[str]:
        shapes = trees(4, depths)
        alike = Counter((tree.operands, tree.depth) for tree in shapes)
        return draw(shapes, size, 99, weights=[1 / alike[t.operands, t.depth] for t in shapes])

    sample = pd.Series(evenly([0, 1, 2], 2 * n))
    counts = sample.str.count("[-+*]").map(lambda signs: f"{signs + 1} operands")
    kinds = sorted(sample.groupby(sample.map(products)), key=lambda kind: _order(*kind))
    return {
        "All": list(sample),
        **{name: list(part) for name, part in [*kinds, *sample.groupby(counts)]},
        "Depth 3, never trained on": evenly([3], n // 2),
    }


def _order(name: str, texts: pd.Series) -> tuple[int, str]:
    return texts.iloc[0].count("*"), name


def right(model: Any, texts: Sequence[str]) -> dict[str, bool]:
    """Whether the model writes each whole answer, and then stops."""
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # Depth 3 is meant.
        written = la.generate(model, [text + "=" for text in texts])
    return {text: got == str(value(syntax(text))) for text, got in zip(texts, written, strict=True)}


def show(models: Sequence[str], sets: Sets) -> None:
    texts = sorted({text for part in sets.values() for text in part})
    marks = [right(la.load(name), texts) for name in models]
    print("\n| Expressions | n |", *(f"`{name}` |" for name in models))
    print("|---" * (2 + len(models)) + "|")
    for name, part in sets.items():
        shares = (wilson(sum(map(own.get, part)) / len(part), len(part)) for own in marks)
        cells = ("{:.1f} ({:.1f}\N{EN DASH}{:.1f}) |".format(*(100 * x for x in s)) for s in shares)
        print(f"| {name} | {len(part):,} |", *cells)


TABLES = {
    "pilot": (one_digit, ["pilot", "pilot-v2", "pilot-mamba"]),
    "step-free": (two_digits, ["step-free", "step-free-v2"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2000, help="expressions in a row")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="tasks")
    parser.add_argument("--model", nargs="+", help="checkpoints, in place of the shipped models")
    args = parser.parse_args()
    for task in args.only:
        sets, shipped = TABLES[task]
        show(args.model or shipped, sets(args.n))


if __name__ == "__main__":
    main()
