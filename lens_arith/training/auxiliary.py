"""An auxiliary loss, which asks the residual stream to hold an expression's intermediates.

Linear readouts must find each one's column totals after one layer, and its digits after a later
one. They are dropped when training ends, and the model never reads or writes a step.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lens_arith.tasks.intermediates import intermediates
from lens_arith.tasks.splits import split_of
from lens_arith.training.config import Auxiliary
from lens_arith.training.packing import PrefixTree
from lens_arith.training.streams import HeldOut

# About the spread of a column's total, so that a readout's weights are of the usual size.
_COLUMN_SCALE = 5.0
# A digit needs its total to a small part of one, so the loss stays steep down to this error.
_COLUMN_TOLERANCE = 0.1


class Lesson(NamedTuple):
    """A batch, with the intermediates that it should pass through."""

    tree: PrefixTree
    nodes: Int[Tensor, " value"]
    stages: Int[Tensor, " value"]
    columns: Float[Tensor, "value place"]
    digits: Int[Tensor, "value place+1"]
    """Of the magnitude, from the units up, and then 1 for a negative value."""
    weight: float

    @property
    def targets(self) -> Int[Tensor, " target"]:
        return self.tree.targets


def lesson(
    tree: PrefixTree,
    prompts: Sequence[str],
    held_out: HeldOut,
    settings: Auxiliary,
    progress: float,
) -> Lesson:
    """`tree` holds the `prompts`, one token to a character. `progress` runs from 0 to 1."""
    places = []
    stages = []
    columns = []
    digits = []
    for start, prompt in zip(tree.starts.tolist(), prompts, strict=True):
        for found in intermediates(prompt.removesuffix("=")):
            if found.stage >= len(settings.column_layers):
                continue
            # A training prompt's factor can be a test problem, whose answer must not be taught.
            problem = prompt[found.start : found.end]
            if split_of(problem) != "train" or problem in held_out:
                continue
            places.append(start + 1 + found.end)  # The start token comes first.
            stages.append(found.stage)
            columns.append(found.column_totals(settings.places))
            magnitude = [abs(found.value) // 10**place % 10 for place in range(settings.places)]
            digits.append([*magnitude, int(found.value < 0)])
    return Lesson(
        tree=tree,
        nodes=tree.rows.flatten()[places],
        stages=torch.tensor(stages),
        columns=torch.tensor(columns),
        digits=torch.tensor(digits),
        weight=settings.weight_at(progress),
    )


class Readouts:
    """All stages share them, so that a value has one form wherever it is computed."""

    def __init__(self, settings: Auxiliary, d_model: int, device: torch.device) -> None:
        self.settings = settings
        sizes = {"columns": settings.places, "digits": 10 * (settings.places + 1)}
        self.weights: dict[str, Tensor] = {}
        for name, size in sizes.items():
            self.weights[f"readout.{name}"] = torch.zeros(size, d_model, device=device)
            self.weights[f"readout.{name}_bias"] = torch.zeros(size, device=device)
        for weight in self.weights.values():
            weight.requires_grad_(True)

    def loss(
        self, streams: Mapping[int, Float[Tensor, "node d_model"]], batch: Lesson
    ) -> Float[Tensor, ""]:
        """The weighted mean over the intermediates. `streams` are those after each layer."""
        if not len(batch.nodes):
            return torch.zeros(())
        totals = self._read("columns", self.settings.column_layers, streams, batch)
        column_loss = F.smooth_l1_loss(
            totals * _COLUMN_SCALE, batch.columns.to(totals), beta=_COLUMN_TOLERANCE
        )
        logits = self._read("digits", self.settings.digit_layers, streams, batch)
        digit_loss = F.cross_entropy(logits.view(-1, 10), batch.digits.flatten().to(logits.device))
        return batch.weight * (column_loss + digit_loss)

    def _read(
        self,
        name: str,
        layers: Sequence[int],
        streams: Mapping[int, Float[Tensor, "node d_model"]],
        batch: Lesson,
    ) -> Float[Tensor, "value output"]:
        """Each intermediate is read at its own token, after the layer of its stage."""
        by_stage = torch.stack([streams[layer][batch.nodes] for layer in layers])
        resid = by_stage[batch.stages, torch.arange(len(batch.nodes))].float()
        normed = F.layer_norm(resid, resid.shape[1:])
        weights = self.weights
        return F.linear(normed, weights[f"readout.{name}"], weights[f"readout.{name}_bias"])
