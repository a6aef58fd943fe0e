"""Forward passes under one call of `la.ablate`, which itself gives only their score."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_arith.analysis.causal.edge_choices import edge_choices, is_edges
from lens_arith.engine.batches import Batch, Row
from lens_arith.engine.cells import Editor, writes_of
from lens_arith.engine.edits import Edit
from lens_arith.engine.selection import Selection
from lens_arith.models.runner import Runner

Read = tuple[dict[str, Tensor], Float[Tensor, "1 scored d"]]
Forward = Callable[[Row, Sequence[str]], Read]
"""Runs a row, and gives the activations at some hooks and the output where it is scored."""
EditOf = Callable[[Row], Edit]
"""A donor is followed by what has been written, so each row gets its own edit."""


def _read(runner: Runner, row: Row, names: Sequence[str], hooks: Any = None) -> Read:
    seen, hidden = runner.read(torch.tensor([row.ids]), names, hooks)
    return seen, hidden[:, row.first_scored :]


def unedited(runner: Runner) -> Forward:
    return lambda row, names: _read(runner, row, names)


def ablated(runner: Runner, row: Row, edit_of: EditOf, options: Mapping[str, Any]) -> Forward:
    """`options` are those of `la.ablate` that say what is ablated."""
    site, components, keep, positions = map(
        options.get, ("site", "components", "keep", "positions")
    )
    selection = Selection(site, None, None, None, components, keep, positions, False)
    if is_edges(site):
        return _without_edges(runner, row, edit_of, selection)
    first = edit_of(row)
    ((_, cell),) = selection.cells(runner, [row], first)
    first.check([row], (target.site for target in cell))
    writes = writes_of(runner, cell)
    wanted = {write.hook: write.target.site for write in writes}

    def forward(row: Row, names: Sequence[str]) -> Read:
        batch = Batch([row], [0])
        editor = Editor(runner, batch, {first: edit_of(row).bind(runner, batch, wanted)})
        return _read(runner, row, names, editor.hooks([writes]))

    return forward


def _without_edges(runner: Runner, row: Row, edit_of: EditOf, selection: Selection) -> Forward:
    """Each receiver then has a stream of its own, so there is none to read."""
    edges, _, (kept,) = edge_choices(runner, [row], selection)
    edit_of(row).check([row], edges.senders)
    chosen = torch.zeros(len(edges), device=runner.device)
    chosen[kept.units] = 1

    def forward(row: Row, _names: Sequence[str]) -> Read:
        cutter = edges.cutter(Batch([row], [0]), edit_of(row), None)
        return {}, cutter.edited(cutter.cut(chosen, alone=True))

    return forward
