import ast
import operator
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lens_arith import InputError
from lens_arith.tasks.expressions import parse, to_example, value_of

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
expressions = st.recursive(
    st.integers(0, 999).map(str),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from("+-*/"), inner).map("".join),
        inner.map("({})".format),
        inner.map("-{}".format),
    ),
)


def python_value(node):
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](python_value(node.left), python_value(node.right))
    return -python_value(node.operand) if isinstance(node, ast.UnaryOp) else Fraction(node.value)


@given(expressions)
def test_values_agree_with_pythons_parser(text):
    try:
        expected = python_value(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        with pytest.raises(InputError, match="divides by zero"):
            parse(text)
        return
    parsed = parse(text)
    assert parsed.value == expected
    for b in parsed.brackets:
        assert b.value == parse(text[b.open + 1 : b.close]).value
        if b.redundant:
            assert (
                parse(text[: b.open] + text[b.open + 1 : b.close] + text[b.close + 1 :]).value
                == expected
            )


templates = st.recursive(
    st.just("{}"),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map("".join) | inner.map("({})".format)
    ),
)


@given(templates, st.data())
def test_a_templates_value_agrees_with_pythons_parser(template, data):
    operands = [data.draw(st.integers(0, 999)) for _ in range(template.count("{}"))]
    tree = ast.parse(template.format(*operands), mode="eval")
    assert value_of(template, operands) == python_value(tree.body)


def test_a_templates_value_has_the_parsers_limit():
    with pytest.raises(InputError, match="over 4000 digits"):
        value_of("{}*{}", [10**2500] * 2)


@given(st.text("0123456789+-*/()= x²٣\n", max_size=12) | st.text(max_size=6))
def test_any_text_gives_a_value_or_our_error(text):
    try:
        assert isinstance(parse(text).value, int | Fraction)
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8-(2*3", "unclosed parenthesis"),
        ("8-2)", "unopened parenthesis"),
        ("3^2", r"unknown character '\^' at column 2"),
        ("3+", "ends where a number is needed"),
        ("2(3)", "needs an operator"),
        ("(" * 101 + "1" + ")" * 101, "deeper than 100"),
        ("9" * 4001 + "+1", "over 4000 digits"),
        ("9*" * 400_000 + "9", "over 4000 digits"),
    ],
    ids=range(8),
)
def test_faults_are_named(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


def test_labels_and_spans():
    example = to_example(parse("58-(21-23)"))
    assert (example.prompt, example.answer) == ("58-(21-23)=", "60")
    depths = [0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0]
    assert example.labels == {
        "depth": 1,
        "char_depth": depths,
        "n_operands": 3,
        "parens_matter": True,
        "redundant": False,
        "bracket_0_value": -2,
    }
    texts = {name: example.prompt[a:b] for name, (a, b) in example.spans.items()}
    assert (texts["operand_2"], texts["operator_1"], texts["bracket_0"]) == ("23", "-", "(21-23)")
    assert not to_example(parse("1+(2*3)")).labels["parens_matter"]
