"""Which part of the forward pass each cell needs, and which cells can share one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lens_arith.engine.cells import Editor, Write
from lens_arith.models.runner import Runner

Entry = Literal["resid_pre", "head", "resid_post"]
_AFTER_HEADS = {
    "head",
    "attn_out",
    "mixer_out",
    "resid_mid",
    "router",
    "neuron",
    "mlp_out",
    "resid_post",
}
# Edits here reach later positions within their own block.
_SPREADING = {"resid_pre", "k", "v", "conv", "ssm_state"}
# A pass with fewer tokens spends its time reading weights, so it takes in further cells even if
# that recomputes some of their positions.
_WORTH_A_PASS = 192


@dataclass(frozen=True)
class Stack:
    """Cells that run in one pass, from the cached activation `entry` of `layer`."""

    cells: list[int]
    layer: int
    entry: Entry
    offset: int


def entry_of(runner: Runner, writes: Sequence[Write]) -> tuple[int, Entry]:
    """The last cached activation that none of these edits comes before."""
    layer = min(write.target.site.layer for write in writes)
    kinds = {write.target.site.kind for write in writes if write.target.site.layer == layer}
    if kinds == {"resid_post"}:
        return layer, "resid_post"
    return layer, "head" if kinds <= _AFTER_HEADS and "pattern" in runner.sites else "resid_pre"


def _offset(runner: Runner, editor: Editor, writes: Sequence[Write]) -> int:
    """How many leading positions can come from the unedited run."""
    if not runner.skips_positions or any(write.target.edit.sees_activation for write in writes):
        return 0
    first, sites = editor.first_change(writes), [write.target.site for write in writes]
    if all(site.layer == runner.n_layers - 1 and site.kind not in _SPREADING for site in sites):
        return max(first, editor.batch.length - editor.batch.keep)
    return first


def plan(
    runner: Runner, editor: Editor, cells: Sequence[Sequence[Write]], max_tokens: int
) -> list[Stack]:
    """Cells that cannot change anything are in no stack."""
    batch, groups = editor.batch, defaultdict(list)
    for index, writes in enumerate(cells):
        if writes and (offset := _offset(runner, editor, writes)) < batch.length:
            groups[entry_of(runner, writes)].append((min(offset, batch.length - batch.keep), index))
    stacks: list[Stack] = []
    for (layer, entry), members in groups.items():
        stack = None
        for offset, index in sorted(members):
            if stack is not None:
                each = len(batch) * (batch.length - stack.offset)
                tokens = each * len(stack.cells)
                if tokens + each <= max_tokens and (
                    offset == stack.offset or tokens < _WORTH_A_PASS
                ):
                    stack.cells.append(index)
                    continue
            stack = Stack([index], layer, entry, offset)
            stacks.append(stack)
    return stacks
