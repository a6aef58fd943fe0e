"""Training batches. A step's batch depends only on the seed and the step, so runs resume."""

import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from lens_arith.engine.batches import Row, encode
from lens_arith.examples import Example
from lens_arith.models.runner import Runner
from lens_arith.tasks.base import Task

IGNORED = -100
_POOL_STEPS = 16
_GROUPS = 4


class Group(NamedTuple):
    """Part of a step's batch. `targets` are those of the last positions, or `IGNORED`."""

    tokens: Int[Tensor, "batch pos"]
    targets: Int[Tensor, "batch kept"]


Stream = Callable[[int], list[Group]]
Source = Callable[[int, int], list[Example]]
"""The examples of pool number `index`, which has `size` of them."""


def generated(task: Task, seed: int) -> Source:
    def pool(index: int, size: int) -> list[Example]:
        problems = task.stream("train", random.Random(f"{seed}/pool/{index}"))
        return [Example(problem + "=", answer) for problem, answer in islice(problems, size)]

    return pool


def shuffled(examples: Sequence[Example], seed: int) -> Source:
    @lru_cache(maxsize=2)
    def epoch(number: int) -> list[Example]:
        return random.Random(f"{seed}/epoch/{number}").sample(examples, len(examples))

    def pool(index: int, size: int) -> list[Example]:
        places = (divmod(at, len(examples)) for at in range(index * size, (index + 1) * size))
        return [epoch(number)[at] for number, at in places]

    return pool


def stream(runner: Runner, source: Source, batch_size: int, loss: str, seed: int) -> Stream:
    """Each step mixes a few groups, each of about one length, so that little is padding."""
    per_step = _GROUPS if batch_size >= 16 * _GROUPS and batch_size % _GROUPS == 0 else 1
    size = batch_size // per_step

    @lru_cache(maxsize=1)
    def groups(index: int) -> list[Group]:
        rows = encode(runner, source(index, _POOL_STEPS * batch_size))
        rows.sort(key=lambda row: len(row.ids))
        pool = [_group(rows[at : at + size], loss) for at in range(0, len(rows), size)]
        random.Random(f"{seed}/groups/{index}").shuffle(pool)
        return pool

    def batch(step: int) -> list[Group]:
        index, at = divmod(step, _POOL_STEPS)
        return groups(index)[at * per_step : (at + 1) * per_step]

    return batch


def _group(rows: list[Row], loss: str) -> Group:
    length = max(len(row.ids) for row in rows)
    first = min(row.first_scored for row in rows) if loss == "answer" else 0
    tokens, targets = [], []
    for row in rows:
        prompt = row.ids[1 : row.prompt_length] if loss == "all" else [IGNORED] * row.first_scored
        tokens.append(row.ids + [0] * (length - len(row.ids)))
        targets.append((prompt + row.targets + [IGNORED] * (length - len(row.ids)))[first:])
    return Group(torch.tensor(tokens), torch.tensor(targets))
