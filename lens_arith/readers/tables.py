"""Any table of records, as rows that know their line. What the cells mean is up to the caller."""

import csv
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lens_arith.errors import InputError
from lens_arith.readers.text import MAX_LINE, decode, read_bytes, read_lines
from lens_arith.tasks.expressions import MAX_DEPTH, MAX_DIGITS

_SEPARATORS = "\t;,|"
_TITLE_ROWS = 30
_INDEX = re.compile(r"|#|index|unnamed \d+|index level \d+")


class Record(NamedTuple):
    where: str
    cells: dict[str, Any]
    typed: bool = True
    """False if the format holds only text, so that numbers are still to be recognised."""


Bare = Callable[[list[str]], Iterable[tuple[int, dict[str, Any]]]]
"""Reads a text file that has no header: from its lines to (line number, cells)."""


def column_key(name: object) -> str:
    """A header, however it was spelled: `Gold_Answer ` and `goldAnswer` give `gold answer`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", "" if name is None else str(name))
    return " ".join(re.findall(r"[^\W_]+|#", words.casefold()))


def read_table(path: Path, headers: Collection[str], bare: Bare) -> list[Record]:
    """The header is the first row that holds one of `headers`, as `column_key` spells them."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(path, headers, bare)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: save this spreadsheet as .xlsx or .csv first.")
    if suffix == ".json":
        return _json(path)
    lines = read_lines(path)
    if suffix in (".jsonl", ".ndjson") or next(filter(str.strip, lines), "").lstrip()[:2] == '{"':
        return _json_lines(path, lines)
    separators = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=(.)"?[\t;,| ]*', lines[0], re.IGNORECASE):
        separators, lines[0] = declared[1], ""
    found = []
    for separator in separators:
        top = islice(split_lines(lines[:_TITLE_ROWS], separator, path, strict=False), _TITLE_ROWS)
        if header := _find_header(top, headers):
            found.append((header[0], header[1], separator))
    if not found:
        return [Record(f"{path}, line {n}", cells, False) for n, cells in bare(lines)]
    # The widest header wins. A tie means one column, whose cells may hold commas or semicolons.
    _, line, separator = max(found, key=lambda f: (f[0], f[2] == "," and suffix == ".csv"))
    rows = split_lines([""] * (line - 1) + lines[line - 1 :], separator, path)
    return list(_under_header(rows, f"{path}, line", typed=False))


def split_lines(
    lines: Sequence[str], separator: str, path: object, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # `a, "b"` is a quoted cell, but in `a, 7` the space is kept: " 7" and "7" are other tokens.
    spaced = re.compile(rf'({re.escape(separator)}|^) +(?="[^"]*" *(?:{re.escape(separator)}|$))')
    ended = (re.sub(r'" +$', '"', spaced.sub(r"\1", line)) + "\n" for line in lines)
    reader, first = csv.reader(ended, delimiter=separator, strict=strict), 1
    try:
        for cells in reader:
            yield first, cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first}: a quote is misplaced or unclosed ({error})."
        ) from None


def _find_header(
    rows: Iterable[tuple[int, Sequence[Any]]], headers: Collection[str]
) -> tuple[int, int] | None:
    """(How many named columns, line) of the best header. A title may be one of the same words."""
    found = [
        (sum(bool(column_key(cell)) for cell in cells), -line)
        for line, cells in rows
        if any(column_key(cell) in headers for cell in cells)
    ]
    return (max(found)[0], -max(found)[1]) if found else None


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _under_header(
    rows: Iterable[tuple[int, Sequence[Any]]], place: str, *, typed: bool
) -> Iterator[Record]:
    filled = ((line, cells) for line, cells in rows if not all(map(_blank, cells)))
    line, header = next(filled)
    keys = [column_key(name) for name in header]
    width = max(i for i, key in enumerate(keys) if key) + 1
    for key, count in Counter(keys).items():
        if key and count > 1:
            raise InputError(f"{place} {line}: the header has the column {key!r} twice.")
    for line, cells in filled:
        if list(cells) == list(header) or str(cells[0]).startswith("# "):
            continue  # Files that were joined repeat their header.
        if not all(map(_blank, cells[width:])):
            raise InputError(
                f"{place} {line}: it has more cells than the header's {width}. "
                "Put quotes around a cell that holds the separator."
            )
        yield _record(f"{place} {line}", dict(zip(header, cells, strict=False)), typed)


def _record(where: str, cells: Any, typed: bool = True) -> Record:
    if isinstance(cells, str):
        cells = {"prompt": cells}
    if not isinstance(cells, dict):
        raise InputError(f'{where}: expected an object such as {{"expr": "1+2", "result": 3}}.')
    kept = {str(k).strip(): v for k, v in cells.items() if not _INDEX.fullmatch(column_key(k))}
    return Record(where, {k: v for k, v in kept.items() if not _blank(v) and v == v}, typed)


def from_rows(rows: Iterable[Any], place: str) -> list[Record]:
    records = (_record(f"{place} {number}", row) for number, row in enumerate(rows, 1))
    return [record for record in records if record.cells]


def _parquet(path: Path) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(pyarrow.BufferReader(read_bytes(path)))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    return from_rows(table.to_pylist(), f"{path}, row")


def _workbook(path: Path, headers: Collection[str], bare: Bare) -> list[Record]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as an Excel workbook: {error}") from None
    sheets = {s.title: list(enumerate(s.iter_rows(values_only=True), 1)) for s in book.worksheets}
    tables = {
        title: rows[header[1] - 1 :]
        for title, rows in sheets.items()
        if (header := _find_header(rows[:_TITLE_ROWS], headers))
    }
    filled = tables or {title: rows for title, rows in sheets.items() if rows}
    if len(filled) > 1:
        raise InputError(f"{path} has data on the sheets {list(filled)}. Save one on its own.")
    rows = next(iter(filled.values()), [])
    if tables:
        return list(_under_header(rows, f"{path}, row", typed=True))
    lines = ["\t".join(str(c) for c in cells if c is not None) for _, cells in rows]
    return [Record(f"{path}, row {n}", cells, False) for n, cells in bare(lines)]


def parse_json(text: str, path: object, line: int = 1) -> Any:
    def integer(digits: str) -> int:
        if len(digits.lstrip("-")) > MAX_DIGITS:
            raise InputError(f"{path}, line {line}: an integer has over {MAX_DIGITS} digits.")
        return int(digits)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{path}, line {line}: an object has the same key twice.")
        return dict(pairs)

    too_deep = InputError(f"{path}, line {line}: nesting is deeper than {MAX_DEPTH} levels.")
    try:
        value = json.loads(text, parse_int=integer, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        at = f"line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {at}: this is not JSON. {error.msg}.") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, list | dict)]
        if not nested:
            return value
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def _json_lines(path: Path, lines: list[str]) -> list[Record]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if filled and (filled[0][1].strip() == "{" or filled[0][1].lstrip()[0] == "["):
        return _json(path)
    records = (
        _record(f"{path}, line {number}", parse_json(line.strip().removesuffix(","), path, number))
        for number, line in filled
    )
    return [record for record in records if record.cells]


def _json(path: Path) -> list[Record]:
    text = decode(read_bytes(path))
    if re.match(r"\s*\{.*\}\s*[\r\n]\s*\{", text):
        return _json_lines(path, read_lines(path))
    value = parse_json(text, path)
    if isinstance(value, dict):
        parts = list(value.values())
        lists = [part for part in parts if isinstance(part, list) and part]
        if {"columns", "data"} <= value.keys() and all(isinstance(p, list) for p in parts):
            rows = (row if isinstance(row, list) else [row] for row in value["data"])
            value = [dict(zip(map(str, value["columns"]), row, strict=False)) for row in rows]
        elif len(lists) == 1 and isinstance(lists[0][0], dict):
            value = lists[0]  # {"examples": [...]}
        elif parts and all(isinstance(part, dict) for part in parts):
            if all(key.isdigit() for key in value):
                value = parts
            else:  # pandas's default: column, then row.
                names = dict.fromkeys(name for part in parts for name in part)
                value = [{key: part.get(name) for key, part in value.items()} for name in names]
        elif len(lists) == len(parts) and len({len(part) for part in lists}) == 1:
            value = [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return from_rows(value if isinstance(value, list) else [value], f"{path}, record")
