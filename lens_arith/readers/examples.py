"""Users' files and data sets as `Example`s."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Any

from lens_arith.errors import InputError, quoted, warn
from lens_arith.examples import Example
from lens_arith.readers import tables
from lens_arith.readers.tables import Record, column_key
from lens_arith.readers.typing_habits import is_arithmetic, is_date, plain, readings, tidy
from lens_arith.spreadsheet import unguard
from lens_arith.tasks.expressions import Number, parse, to_example

# In order of preference. A column named as an expression must hold one.
_EXPRESSIONS = ("expr", "expression", "expressions")
_PROMPTS = (*_EXPRESSIONS, "prompt", "prompts", "input", "question", "problem", "equation", "text")
_ANSWERS = (
    "answer",
    "answers",
    "result",
    "results",
    "gold",
    "gold answer",
    "correct answer",
    "expected",
    "solution",
    "target",
    "output",
)
_SHOWN_WARNINGS = 5


def read_examples(source: Any) -> list[Example]:
    """Read JSON Lines, JSON, CSV, TSV, xlsx, Parquet or text, or a `datasets.Dataset`.

    Arithmetic is normalised and gets its `=`, spans, labels and any missing answer. Other prompts
    stay exactly as typed. Further columns become labels.
    """
    if isinstance(source, str | os.PathLike):
        name = str(source)
        records = tables.read_table(Path(source), _PROMPTS, lambda lines: _bare(lines, name))
    elif isinstance(source, Mapping):
        raise InputError(f"Pick one split of the data set, such as one of {list(source)}.")
    else:
        name = "The data set"
        rows = source.to_dict("records") if hasattr(source, "iterrows") else source
        records = tables.from_rows(rows, "row")
    if not records:
        raise InputError(f"{name} holds no examples.")
    examples, doubts = [], []
    for record in records:
        try:
            example, doubt = _example(record)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        examples.append(example)
        doubts += [f"{record.where}: {doubt}"] if doubt else []
    words = [i for i, example in enumerate(examples) if "equals" not in example.spans]
    if 0 < len(words) < len(examples) / 2:
        doubts += [
            f"{records[i].where}: {quoted(examples[i].prompt)} is not arithmetic, unlike most "
            "of the file. It is kept as typed."
            for i in words
        ]
    for doubt in doubts[:_SHOWN_WARNINGS]:
        warn(doubt)
    if len(doubts) > _SHOWN_WARNINGS:
        warn(f"{name} has {len(doubts) - _SHOWN_WARNINGS} more such lines.")
    return examples


def _bare(lines: list[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """With no header, a line is an expression, with or without its answer, or a prompt."""
    table = name.lower().endswith((".csv", ".tsv", ".xlsx"))
    for number, line in enumerate(lines, 1):
        if not line.strip("\t;,| \u00a0") or line.lstrip().startswith("# "):
            continue
        left, *right = re.split(r"(?:= *)?[\t;,|]|=", line.replace('"', ""), maxsplit=1)
        answer = "".join(right).strip("\t;,| ")
        if is_arithmetic(tidy(left)) and (not answer or readings(answer)):
            yield number, {"expr": left} | ({"answer": answer} if answer else {})
        elif table:
            raise InputError(
                f"{name}, line {number}: {quoted(line)} is neither arithmetic nor a header. "
                f"Name the prompt's column one of: {', '.join(_PROMPTS)}."
            )
        else:
            yield number, {"prompt": line}


def _example(record: Record) -> tuple[Example, str | None]:
    """The example, and what to warn about."""
    cells, names = dict(record.cells), {column_key(name): name for name in record.cells}
    column = next((key for key in _PROMPTS if key in names), None)
    if column is None:
        raise InputError(
            f"there is no prompt. It has {list(cells)}, and needs one of: {', '.join(_PROMPTS)}."
        )
    typed = cells.pop(names[column])
    answer = next((cells.pop(names[key]) for key in _ANSWERS if key in names), None)
    if not isinstance(typed, str | int | float | date):
        raise InputError(f"the prompt must be text, not {quoted(str(typed))}.")
    prompt = str(typed) if record.typed else unguard(str(typed))
    answer = answer if record.typed or answer is None else unguard(answer)
    spans, labels = _spans_and_labels(cells, record.typed)
    if labels.get("task") in ("base_convert", "poly_expand"):  # The step-free study's other tasks.
        prompt = prompt.removesuffix("=") + "="
    text = tidy(prompt)
    if is_date(prompt) and not (is_arithmetic(text) and parse(text).value in readings(answer)):
        raise InputError(
            f"{quoted(prompt)} looks like an expression that a spreadsheet turned into a date. "
            "Format the column as text and type it again."
        )
    left, _, right = text.partition("=")
    if is_arithmetic(left) and answer is None and readings(right):
        text, answer = left, right
    # (a+b)(c+d) asks for an expansion, which has no one value to compute.
    if column not in _EXPRESSIONS and (not is_arithmetic(text) or ")(" in text):
        return Example(prompt, _free_answer(answer, record.typed), spans, labels), None
    expression = parse(text.removesuffix("="))
    if not expression.operators and not expression.brackets:
        raise InputError(f"{quoted(prompt)} is a lone number. Did a spreadsheet compute it?")
    example = to_example(expression)
    answer, doubt = _answer(answer, expression.value, expression.text)
    if isinstance(labels.get("depth"), list):  # The step-free study's name for `char_depth`.
        del labels["depth"]
    if prompt != example.prompt and column not in _EXPRESSIONS and (spans or prompt != str(typed)):
        # Its spans count its own characters, or it was marked as literal text.
        return Example(prompt, answer, spans, labels), doubt
    spans, labels = {**example.spans, **spans}, {**example.labels, **labels}
    return replace(example, answer=answer, spans=spans, labels=labels), doubt


def _answer(cell: Any, value: Number, text: str) -> tuple[str, str | None]:
    """The expression's value settles what an ambiguous cell such as `1,234` means."""
    if cell is None or str(cell).strip() == "?":
        if value.denominator != 1:
            raise InputError(f"{quoted(text)} is not a whole number, so give its answer.")
        return str(value), None
    if isinstance(cell, float) and not math.isfinite(cell):
        raise InputError(f"the answer is {cell}, which is not a number.")
    numbers = readings(cell)
    for number in numbers:
        if Fraction(number) == value:
            return plain(number), None
    if isinstance(cell, date) or is_date(str(cell)):
        raise InputError(f"the answer {quoted(str(cell))} looks like a date.")
    if len(numbers) > 1:
        raise InputError(f"the answer {cell!r} could be {' or '.join(map(plain, numbers))}.")
    if numbers and "e" in str(cell).lower():
        raise InputError(f"the answer {cell!r} has lost digits: {quoted(text)} is {value}.")
    digits = re.fullmatch(r"[0-9]+", str(cell).strip())  # Leading zeros may be meant.
    answer = plain(numbers[0]) if numbers and not digits else str(cell).strip()
    return answer, (
        f"the answer {quoted(answer)} is not the value of {quoted(text)}, which is {value}. "
        "The file's answer is used."
    )


def _free_answer(cell: Any, typed: bool) -> str | None:
    if cell is None or (isinstance(cell, str) and typed):
        return cell
    if isinstance(cell, str):
        return re.sub(r"^(-?\d+)\.0$", r"\1", cell)
    if not readings(cell):
        raise InputError(f"the answer must be text or a number, not {quoted(str(cell))}.")
    return plain(readings(cell)[0])


def _spans_and_labels(cells: dict[str, Any], typed: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    values = {name: cell if typed else _label(unguard(cell)) for name, cell in cells.items()}
    spans, nested = values.pop("spans", {}), values.pop("labels", {})
    if not isinstance(nested, dict):
        values["labels"], nested = nested, {}
    try:
        spans = {name: (int(span[0]), int(span[1])) for name, span in spans.items() if span}
    except (AttributeError, TypeError, ValueError, LookupError, OverflowError):
        raise InputError('spans must look like {"number": [4, 7]}.') from None
    labels = {"depth" if column_key(k) == "depth" else k: v for k, v in (values | nested).items()}
    return spans, {name: value for name, value in labels.items() if value is not None}


def _label(cell: str) -> Any:
    text = cell.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text[0] in "[{":
        with suppress(InputError):
            return tables.parse_json(text, "")
    numbers = readings(text) if re.fullmatch(r"[-+\u2212]?(?!0\d)\d[\d.,eE+-]*", text) else []
    if not numbers:
        return text
    if len(numbers) > 1 and "," in text:
        raise InputError(f"the label {text!r} could be {' or '.join(map(plain, numbers))}.")
    return int(numbers[0]) if numbers[0] == numbers[0].to_integral_value() else float(numbers[0])
