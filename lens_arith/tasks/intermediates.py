"""The values that an expression passes through, as long multiplication works them out.

A sum of products can be added up in one go, column by column. Only a factor must be known digit by
digit before the work goes on. So the intermediates are the computed factors, and the answer.
"""

import ast
from typing import NamedTuple


class Intermediate(NamedTuple):
    start: int
    end: int
    """The first character after it, where a model that reads left to right has seen it all."""
    stage: int
    """0 if all its factors are written numbers, and otherwise one more than the latest of them."""
    value: int
    pieces: list[int]
    """Its written terms, and each product of two digits at its place: 12*7+5 has 14, 70 and 5.

    They add up to the value, or to its negative: the first product always counts as positive.
    """

    def column_totals(self, places: int) -> list[float]:
        """For each place from the units up, the pieces' sum, without their digits above it.

        The last digit before its point is that place's digit of the pieces' sum. For 12*7+5 the
        units have 4 + 0 + 5 = 9, and the tens 1.4 + 7.0 + 0.5 = 8.9.
        """
        totals = []
        for place in range(places):
            unit = 10**place
            above = 10 * unit
            kept = (piece % (above if piece > 0 else -above) for piece in self.pieces)
            totals.append(sum(kept) / unit)
        return totals


def intermediates(expression: str) -> list[Intermediate]:
    """The computed factors of a generator's expression, in the order of work, and then itself."""
    found: list[Intermediate] = []
    _work_out(ast.parse(expression, mode="eval").body, (0, len(expression)), found)
    return found


def _work_out(node: ast.expr, span: tuple[int, int], found: list[Intermediate]) -> Intermediate:
    """Add to `found` the factors that `node` needs, and then `node`."""
    stage = 0
    first_sign = 0
    pieces = []
    for sign, term in _terms(node, 1):
        if not isinstance(term, ast.BinOp):
            pieces.append(sign * ast.literal_eval(term))
            continue
        left, left_wait = _factor(term.left, found)
        right, right_wait = _factor(term.right, found)
        stage = max(stage, left_wait, right_wait)
        if (left < 0) != (right < 0):
            sign = -sign
        first_sign = first_sign or sign
        pieces += [sign * x * y for x in _expanded(left) for y in _expanded(right)]
    # A product is worked out on magnitudes, so its columns should not depend on its sign.
    turned = [-piece for piece in pieces] if first_sign < 0 else pieces
    found.append(Intermediate(*span, stage, sum(pieces), turned))
    return found[-1]


def _factor(node: ast.expr, found: list[Intermediate]) -> tuple[int, int]:
    """Its value, and the first stage that can use it."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node), 0
    worked = _work_out(node, (node.col_offset, node.end_col_offset or 0), found)
    return worked.value, worked.stage + 1


def _terms(node: ast.expr, sign: int) -> list[tuple[int, ast.expr]]:
    """The numbers and products that it adds up, with their signs."""
    if not isinstance(node, ast.BinOp) or isinstance(node.op, ast.Mult):
        return [(sign, node)]
    right_sign = -sign if isinstance(node.op, ast.Sub) else sign
    return _terms(node.left, sign) + _terms(node.right, right_sign)


def _expanded(number: int) -> list[int]:
    """-305 as 5, 0 and 300."""
    return [int(digit) * 10**place for place, digit in enumerate(reversed(str(abs(number))))]
