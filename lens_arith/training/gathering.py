"""`index_select` with a gradient that stays quick when it is compiled.

Asked to be deterministic, `torch.compile` would add that gradient up one number at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

Source = Float[Tensor, "count d"]
Taken = Float[Tensor, "taken d"]
Index = Int[Tensor, " taken"]


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Source, index: Index) -> Taken:
        ctx.save_for_backward(index)
        ctx.count = x.shape[0]
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Taken) -> tuple[Source, None]:
        sources, order = ctx.saved_tensors[0].sort(stable=True)
        starts = torch.searchsorted(sources, torch.arange(ctx.count, device=grad.device))
        return F.embedding_bag(order, grad.contiguous(), starts, mode="sum"), None


def take(x: Source, index: Index) -> Taken:
    return _Take.apply(x, index)
