"""A step's examples, with each prefix once, and laid end to end in rows for attention."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor


class Lesson(NamedTuple):
    """One example's tokens, end token included. All from `first_target` on carry loss."""

    ids: list[int]
    first_target: int


class Packed(NamedTuple):
    """A node is a token with all that comes before it. Examples that start alike share nodes."""

    tokens: Int[Tensor, " node"]
    positions: Int[Tensor, " node"]
    rows: Int[Tensor, "row pos"]
    """Each example's nodes, in order. Padding is node 0, which is a start and sees only itself."""
    places: Int[Tensor, " node"]
    """Where each node first stands in the flattened rows."""
    scored: Int[Tensor, " target"]
    """The nodes that predict a target."""
    targets: Int[Tensor, " target"]


def pack(lessons: Sequence[Lesson], width: int) -> Packed:
    """Longest first, each into the fullest row that has room."""
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    after: dict[tuple[int, int], int] = {}
    rows: list[int] = []
    tokens: list[int] = []
    positions: list[int] = []
    places: list[int] = []
    scored: list[int] = []
    targets: list[int] = []
    for ids, first in sorted(lessons, key=lambda lesson: -len(lesson.ids)):
        length = len(ids) - 1
        room = next((room for room in range(length, width) if rows_with_room[room]), width)
        if room == width:
            rows_with_room[room].append(len(rows) // width)
            rows += [0] * width
        row = rows_with_room[room].pop()
        rows_with_room[room - length].append(row)
        start, node = (row + 1) * width - room, -1
        for position, token in enumerate(ids[:-1]):
            rows[start + position] = node = after.setdefault((node, token), len(tokens))
            if node == len(tokens):
                tokens.append(token)
                positions.append(position)
                places.append(start + position)
        scored += rows[start + first - 1 : start + length]
        targets += ids[first:]
    parts = tokens, positions, np.reshape(rows, (-1, width)), places, scored, targets
    return Packed(*(torch.from_numpy(np.asarray(part)) for part in parts))
