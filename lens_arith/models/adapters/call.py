"""The state of one forward pass through a wrapped model."""

from dataclasses import dataclass

from jaxtyping import Bool
from torch import Tensor

from lens_arith.models.runner import Past, Record


@dataclass(frozen=True)
class Call:
    real: Bool[Tensor, "batch pos"] | None = None
    """Which positions are not padding."""
    past: Past | None = None
    record: Record | None = None
    implicit: dict[int, Tensor] | None = None
    """Filled, by layer, with Mamba's implicit attention."""
