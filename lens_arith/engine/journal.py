"""Finished pieces of a long analysis, kept so that it can go on after a kill."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lens_arith.storage import digest

Piece = dict[str, np.ndarray]
_active: ContextVar[tuple[dict[str, Piece], Callable[[str, Piece], None]] | None] = ContextVar(
    "journal", default=None
)


@contextmanager
def journal(finished: dict[str, Piece], note: Callable[[str, Piece], None]) -> Iterator[None]:
    """Within the block, reuse `finished` pieces and pass each new one to `note`.

    Keys tell pieces apart only within one analysis of one model and data set.
    """
    token = _active.set((finished, note))
    try:
        yield
    finally:
        _active.reset(token)


def remembered(key: Any, compute: Callable[[], Piece]) -> Piece:
    active = _active.get()
    if active is None:
        return compute()
    (finished, note), name = active, digest(key)
    if name in finished:
        return finished[name]
    piece = compute()
    note(name, piece)
    return piece
