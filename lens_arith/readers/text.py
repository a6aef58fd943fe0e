"""Text files, however they were saved."""

import re
from pathlib import Path

from bs4.dammit import UnicodeDammit

from lens_arith.errors import InputError

MAX_LINE = 1_000_000


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if limit is not None and len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit / 1e6:g} MB.")
    return data


def decode(data: bytes) -> str:
    return (UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or "") if data else ""


def read_lines(path: Path) -> list[str]:
    """The file's lines, without their ends."""
    lines = re.split(r"\r*\n|\r", decode(read_bytes(path)))
    for number, line in enumerate(lines, 1):
        check_line(line, f"{path}, line {number}")
    return lines


def check_line(line: str, where: str) -> None:
    if len(line) > MAX_LINE:
        raise InputError(f"{where}: the line is over the limit of 1 MB.")
    if "\0" in line:
        raise InputError(f"{where}: this is not text. It holds a NUL character.")
