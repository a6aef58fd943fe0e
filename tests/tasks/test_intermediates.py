"""Intermediates, against the parser and against sums done by hand."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lens_arith.tasks.expressions import parse
from lens_arith.tasks.intermediates import intermediates
from lens_arith.tasks.presets import task_for


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("((12-(3+4)))", [("((12-(3+4)))", 0, 5)]),
        ("2*3-4*5", [("2*3-4*5", 0, -14)]),
        ("9-12*3*4", [("12*3", 0, 36), ("9-12*3*4", 1, -135)]),
        ("(1-3)*((4+5))", [("1-3", 0, -2), ("4+5", 0, 9), ("(1-3)*((4+5))", 1, -18)]),
        ("(1+2)*3*4", [("1+2", 0, 3), ("(1+2)*3", 1, 9), ("(1+2)*3*4", 2, 36)]),
    ],
)
def test_computed_factors_come_first_and_the_answer_last(expression, expected):
    found = intermediates(expression)
    assert [(expression[one.start : one.end], one.stage, one.value) for one in found] == expected


@pytest.mark.parametrize(
    ("expression", "totals"),
    [
        ("12*7+5", [9, 8.9, 0.89]),
        # 72, 560, 540 and 4,200
        ("68*79", [2, 7.2 + 6 + 4, 0.72 + 5.6 + 5.4 + 2]),
        ("25-49", [5 - 9, 2.5 - 4.9, -0.24]),
        # The product counts as positive, and so the 5 as negative.
        ("5-12*7", [4 - 5, 1.4 + 7 - 0.5, 0.79]),
    ],
)
def test_column_totals(expression, totals):
    assert intermediates(expression)[-1].column_totals(3) == pytest.approx(totals)


@given(st.sampled_from(["step-free", "pilot-v2"]), st.integers(0, 10**6))
def test_values_are_the_parsers_and_totals_end_in_their_digits(preset, seed):
    expression, _ = task_for(preset, answers=None).draw(random.Random(seed))
    for found in intermediates(expression):
        assert found.value == parse(expression[found.start : found.end]).value
        total = sum(found.pieces)
        assert abs(total) == abs(found.value)
        last_digits = [math.floor(column) % 10 for column in found.column_totals(8)]
        assert last_digits == [total // 10**place % 10 for place in range(8)]
