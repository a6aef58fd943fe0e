"""The native transformer's loss as one plain function of its own weights.

The twin has no hook points, so it is quicker than the `HookedTransformer` and can be compiled. It
holds no weights of its own: training it trains the model.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lens_arith.errors import warn
from lens_arith.training.gathering import take
from lens_arith.training.packing import PrefixTree

Weights = Mapping[str, Tensor]
Residual = Float[Tensor, "node d_model"]
Projections = Float[Tensor, "node 3*d_model"]
Heads = Float[Tensor, "node head d_head"]
Mask = Float[Tensor, "row 1 query key"]
Outputs = tuple[Float[Tensor, ""], dict[int, Residual]]


class Twin:
    def __init__(self, model: Any, watched: Collection[int] = ()) -> None:
        """`watched` are the layers whose output is wanted too. The last cannot be among them."""
        self.watched = tuple(watched)
        self.shape = model.spec.architecture
        self.eps = model.cfg.eps
        self.weights: Weights = model.weights()
        self.blocks = [
            {
                name.removeprefix(prefix): weight
                for name, weight in self.weights.items()
                if name.startswith(prefix)
            }
            for prefix in (f"blocks.{layer}." for layer in range(self.shape.num_layers))
        ]
        self.compiled: Any = None
        if self.shape.use_rope:
            self.cos = model.blocks[0].attn.rotary_cos[:, ::2]
            self.sin = model.blocks[0].attn.rotary_sin[:, ::2]

    def __call__(self, batch: PrefixTree) -> Outputs:
        """The sum of the cross-entropies of the batch's targets, and the watched streams."""
        batch = PrefixTree(*(part.to(self.weights["embedding"].device) for part in batch))
        # The mask is made here, or compiled code would work it out again for each head and layer.
        parts = (*batch[:-1], _mask(batch.positions[batch.rows]))
        # A size of 1 cannot be dynamic in compiled code.
        if self.compiled is None or not torch.is_grad_enabled() or len(batch.rows) == 1:
            return self.loss(*parts)
        for part in parts:  # Steps differ in their nodes and rows, and share one compilation.
            torch._dynamo.mark_dynamic(part, 0)
        return self.compiled(*parts)

    def compile(self, batch: PrefixTree) -> None:
        """Kernels are tuned to `batch`, so a resumed run must pass the one that it began with."""
        self.compiled = torch.compile(self.loss, dynamic=False, fullgraph=True)
        try:
            torch.autograd.grad(self(batch)[0], list(self.weights.values()))
        # This is the base of the errors for a missing C++ compiler and for a missing Triton.
        except torch._dynamo.exc.ShortenTraceback as error:
            self.compiled = None
            warn(
                "Training runs without compiling, which is slower. torch.compile needs a C++ "
                f"compiler, and Triton on a GPU. It said: {str(error).strip().splitlines()[0]}"
            )

    def loss(self, *parts: Tensor) -> Outputs:
        """`parts` are those of a `PrefixTree`, with the mask in place of `starts`."""
        tokens, positions, rows, places, scored, targets, mask = parts
        shape = self.shape
        resid = self._drop(take(self.weights["embedding"], tokens))
        if not shape.use_rope:
            resid = resid + take(self.weights["positions"], positions)
        # Only for attention are nodes laid out in rows, and there each head's vector by itself.
        heads = torch.arange(shape.num_heads, device=rows.device)
        into_rows = (rows[:, None] * shape.num_heads + heads[:, None]).flatten()
        streams = {}
        for layer, block in enumerate(self.blocks):
            if layer == 0 and shape.use_rope and not shape.dropout:
                # The first block's projections depend on the token alone, and there are few.
                qkv = take(self._project(self.weights["embedding"], block), tokens)
            else:
                qkv = self._project(resid, block)
            if layer == shape.num_layers - 1:  # From here on, only nodes with a target matter.
                resid = take(resid, scored)
                places = places[scored]
            q, k, v = (
                take(x.flatten(0, 1), into_rows).view(-1, rows.shape[1], x.shape[-1])
                for x in self._split_heads(qkv, positions)
            )
            z = take(self._attend(q, k, v, mask).flatten(0, 1), places)
            resid = self._finish_block(resid, z, block)
            if layer in self.watched:
                streams[layer] = resid
        return self._cross_entropy(resid, targets), streams

    def _drop(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return F.dropout(x, self.shape.dropout) if self.shape.dropout else x

    def _norm(self, resid: Residual, weights: Weights, name: str) -> Residual:
        scale = weights[name + ".scale"]
        return F.layer_norm(resid, scale.shape, scale, weights[name + ".shift"], self.eps)

    def _project(self, resid: Residual, block: Weights) -> Projections:
        """Queries, keys and values, from one product."""
        query = block["query"] * block["query"].shape[-1] ** -0.5
        key = block["key"]
        if self.shape.use_rope:
            # RoPE turns adjacent pairs. Scores do not depend on the order of a head's
            # dimensions, and two halves are quicker to turn than interleaved pairs.
            query, key = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (query, key))
        fused = torch.cat([query, key, block["value"]]).transpose(0, 1).flatten(1)
        return self._norm(resid, block, "attention_norm") @ fused

    def _split_heads(self, qkv: Projections, positions: Int[Tensor, " node"]) -> list[Heads]:
        q, k, v = qkv.unflatten(-1, (3 * self.shape.num_heads, -1)).chunk(3, -2)
        if not self.shape.use_rope:
            return [q, k, v]
        cos = self.cos[positions].unsqueeze(-2)
        sin = self.sin[positions].unsqueeze(-2)
        return [_rotate(q, cos, sin), _rotate(k, cos, sin), v]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Float[Tensor, "row pos d"]:
        """`q`, `k` and `v` are [row * head, pos, d_head]."""
        heads = (-1, self.shape.num_heads)
        pattern = ((q @ k.mT).unflatten(0, heads) + mask).softmax(-1)
        z = (self._drop(pattern).flatten(0, 1) @ v).unflatten(0, heads)
        return z.transpose(1, 2).flatten(2)

    def _finish_block(self, resid: Residual, z: Residual, block: Weights) -> Residual:
        """Add the heads' output, and then the MLP's."""
        resid = resid + self._drop(z @ block["output"].flatten(0, 1))
        x = self._norm(resid, block, "mlp_norm")
        activate = F.silu if self.shape.ffn_type == "swiglu" else F.gelu
        up = x @ block["up"] + block["up_bias"]
        if self.shape.ffn_type == "gelu":
            neurons = activate(up)
        else:
            neurons = activate(x @ block["gate"] + block["gate_bias"]) * up
        return resid + self._drop(neurons @ block["down"] + block["down_bias"])

    def _cross_entropy(self, resid: Residual, targets: Int[Tensor, " token"]) -> Float[Tensor, ""]:
        weights = self.weights
        unembedding = weights["embedding"].T if self.shape.tie_weights else weights["unembedding"]
        logits = self._norm(resid, weights, "final_norm") @ unembedding
        return F.cross_entropy(logits.float(), targets, reduction="sum")


def _mask(positions: Int[Tensor, "row pos"]) -> Mask:
    """A token sees back as far as its own position says, which is to its example's start."""
    columns = torch.arange(positions.shape[1], device=positions.device)
    back = columns[:, None] - columns
    hidden = (back < 0) | (back > positions[:, None, :, None])
    return torch.zeros(hidden.shape, device=hidden.device).masked_fill(hidden, -torch.inf)


def _rotate(x: Heads, cos: Tensor, sin: Tensor) -> Heads:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
