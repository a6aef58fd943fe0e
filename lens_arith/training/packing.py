"""Lay a step's examples out as tensors, so that little is padding.

For a transformer they go end to end in rows of one width. A recurrent model would carry its state
from one into the next, so it gets groups of about one length.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

IGNORED = -100
"""The target of a position that carries no loss, as in PyTorch's cross-entropy."""
_GROUPS = 4


class Tokenized(NamedTuple):
    """One example's tokens, end token included. All from `first_target` on carry loss."""

    ids: list[int]
    first_target: int


class Group(NamedTuple):
    """One example a row. `targets` are those of the last positions."""

    tokens: Int[Tensor, "batch pos"]
    targets: Int[Tensor, "batch kept"]


class PrefixTree(NamedTuple):
    """For a transformer. Examples that start alike share the work on that start.

    A node is a token with all that comes before it.
    """

    tokens: Int[Tensor, " node"]
    positions: Int[Tensor, " node"]
    rows: Int[Tensor, "row pos"]
    """Each example's nodes, in order. Padding is node 0, which is a start and sees only itself."""
    places: Int[Tensor, " node"]
    """Where each node first stands in the flattened rows."""
    scored: Int[Tensor, " target"]
    """The nodes that predict a target."""
    targets: Int[Tensor, " target"]
    starts: Int[Tensor, " example"]
    """Where each example starts in the flattened rows."""


def grouped(batch: Sequence[Tokenized]) -> list[Group]:
    ordered = sorted(batch, key=lambda example: len(example.ids))
    size = max(16, math.ceil(len(batch) / _GROUPS))
    return [_group(ordered[at : at + size]) for at in range(0, len(batch), size)]


def _group(batch: Sequence[Tokenized]) -> Group:
    start = min(example.first_target for example in batch)
    tokens = []
    targets = []
    for ids, first in batch:
        padding = len(batch[-1].ids) - len(ids)
        tokens.append(ids[:-1] + [0] * padding)
        targets.append([IGNORED] * (first - start) + ids[first:] + [IGNORED] * padding)
    return Group(torch.tensor(tokens), torch.tensor(targets))


def _place(batch: Sequence[Tokenized], width: int) -> tuple[dict[int, int], int]:
    """Each example's start in the flattened rows, by its index, and the number of rows.

    The longest go first, each into the fullest row that has room for it.
    """
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    starts = {}
    count = 0
    for index, example in sorted(enumerate(batch), key=lambda pair: -len(pair[1].ids)):
        length = len(example.ids) - 1  # The end token is a target, but never an input.
        room = next((room for room in range(length, width) if rows_with_room[room]), width)
        if room == width:
            rows_with_room[room].append(count)
            count += 1
        row = rows_with_room[room].pop()
        rows_with_room[room - length].append(row)
        starts[index] = (row + 1) * width - room
    return starts, count


def pack_tree(batch: Sequence[Tokenized], width: int) -> PrefixTree:
    starts, count = _place(batch, width)
    children: dict[tuple[int, int], int] = {}
    rows = [0] * (count * width)
    nodes: list[tuple[int, int, int]] = []
    scored: list[int] = []
    targets: list[int] = []
    for index, start in starts.items():
        ids, first = batch[index]
        node = -1
        for position, token in enumerate(ids[:-1]):
            node = children.setdefault((node, token), len(nodes))
            rows[start + position] = node
            if node == len(nodes):
                nodes.append((token, position, start + position))
        scored += rows[start + first - 1 : start + len(ids) - 1]
        targets += ids[first:]
    tokens, positions, places = np.array(nodes).T.copy()
    in_order = [starts[index] for index in range(len(batch))]
    parts = (tokens, positions, np.reshape(rows, (-1, width)), places, scored, targets, in_order)
    return PrefixTree(*(torch.from_numpy(np.asarray(part)) for part in parts))
