"""A residual LSTM language model with hook points, and its runner."""

from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from lens_arith.core.sites import RECURRENT_SITES
from lens_arith.models.interface import Strict
from lens_arith.models.loans import Borrowable, borrowing
from lens_arith.models.modules import drawn
from lens_arith.models.ports import INLET, Port
from lens_arith.models.runner import Pass, Runner
from lens_arith.models.spec import ModelSpec
from lens_arith.models.text import Codec, list_tokenizer
from lens_arith.models.trained import Trained


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.lstm = nn.LayerNorm(width), nn.LSTM(width, width, batch_first=True)
        self.hook_resid_pre, self.hook_mixer_out, self.hook_resid_post = (
            HookPoint() for _ in range(3)
        )

    def forward(self, resid: Float[Tensor, "batch pos d"]) -> Float[Tensor, "batch pos d"]:
        resid = self.hook_resid_pre(resid)
        return self.hook_resid_post(resid + self.hook_mixer_out(self.lstm(self.norm(resid))[0]))


class Lstm(Trained, Strict, Borrowable, HookedRootModule):
    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        HookedRootModule.__init__(self)
        shape, size = spec.architecture, len(spec.vocab)
        self.spec, self.tokenizer = spec, list_tokenizer(spec.vocab, spec.text)
        self.codec = Codec(self.tokenizer, spec.text, own_specials=False)
        self.cfg = SimpleNamespace(
            model_name=shape.name,
            n_layers=shape.num_layers,
            n_ctx=shape.max_seq_len,
            d_model=shape.d_model,
            d_vocab=size,
            d_vocab_out=size,
            attention_dir="causal",
        )

        def draw_weights() -> None:
            self.embedding = nn.Parameter(0.1 * torch.randn(size, shape.d_model))
            self.unembedding = (
                self.embedding
                if shape.tie_weights
                else nn.Parameter(0.1 * torch.randn(size, shape.d_model))
            )
            self.blocks = nn.ModuleList(_Block(shape.d_model) for _ in range(shape.num_layers))

        drawn(seed, draw_weights)
        self.hook_embed, self.final_norm = HookPoint(), nn.LayerNorm(shape.d_model)
        self.setup()
        self.eval()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    @borrowing
    def forward(self, input: Any) -> Float[Tensor, "batch pos d_vocab"]:
        tokens = torch.atleast_2d(input) if isinstance(input, Tensor) else self.to_tokens(input)
        resid = self.hook_embed(self.embedding[tokens])
        for block in self.blocks:
            resid = block(resid)
        return self.final_norm(resid) @ self.unembedding.T


class LstmRunner(Runner):
    def __init__(self, model: Lstm) -> None:
        super().__init__(model, model.codec, model.spec.model_dump())
        self.sites = {
            kind: RECURRENT_SITES[kind] for kind in ("resid_pre", "mixer_out", "resid_post")
        }
        self.units = {}

    @property
    def skips_positions(self) -> bool:
        return False  # PyTorch's LSTM does not show its cell state at each position.

    def _forward(self, tokens: Int[Tensor, "batch pos"], part: Pass) -> Tensor:
        model = self.model
        if not self.plain:
            return model(tokens)
        resid = part.start.resid if part.start else model.hook_embed(model.embedding[tokens])
        for block in model.blocks[part.start.layer if part.start else 0 : part.stop]:
            resid = block(resid)
        return resid

    @borrowing
    def project(
        self, resid: Float[Tensor, "batch pos d"], rows: slice | Int[Tensor, " token"]
    ) -> Float[Tensor, "batch pos token"]:
        return self.model.final_norm(resid) @ self.model.unembedding[rows].T

    def ports(self, layer: int) -> list[Port]:
        return [Port("mixer_in", "resid_pre", INLET.format(layer), self.model.blocks[layer].norm)]

    def inlet(self, layer: int) -> nn.Module:
        return self.model.blocks[layer].lstm

    def untrained(self, seed: int) -> Runner:
        return LstmRunner(Lstm(self.model.spec.but(task=None), seed).to(self.device))
