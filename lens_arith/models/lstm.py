"""A residual LSTM language model with hook points, and its runner."""

from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lens_arith.data.sites import RECURRENT_SITES
from lens_arith.models.modules import drawn
from lens_arith.models.partial import Pass
from lens_arith.models.patcher import patcher_of
from lens_arith.models.precision import linear_in_fp32
from lens_arith.models.receivers import NORMED_INPUT, Receiver
from lens_arith.models.runner import Logits, Rows, Runner, Stream
from lens_arith.models.spec import ModelSpec
from lens_arith.models.text import Codec, list_tokenizer
from lens_arith.models.trained import Trained
from lens_arith.models.transformer_lens_api import TransformerLensAPI


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.hook_resid_pre = HookPoint()
        self.hook_mixer_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self, resid: Float[Tensor, "batch pos d"], real: Bool[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos d"]:
        resid = self.hook_resid_pre(resid)
        normed = self.norm(resid)
        if normed.is_cpu and torch.is_autocast_enabled("cpu"):
            # PyTorch picks its kernel by the input's type. Picked for fp32 and then given half
            # precision, that kernel fails on a processor with no instructions for it.
            normed = normed.to(torch.get_autocast_dtype("cpu"))
        if real is None:
            mixed = self.lstm(normed)[0]
        else:  # The padding goes last, where it reaches nothing.
            order = (~real).long().argsort(dim=1, stable=True)[..., None].expand_as(normed)
            reordered = self.lstm(normed.gather(1, order))[0]
            mixed = torch.empty_like(normed).scatter(1, order, reordered)
        return self.hook_resid_post(resid + self.hook_mixer_out(mixed))


class Lstm(Trained, TransformerLensAPI):
    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        super().__init__()
        shape = spec.architecture
        size = len(spec.vocab)
        self.spec = spec
        self.tokenizer = list_tokenizer(spec.vocab, spec.text)
        self.codec = Codec(self.tokenizer, spec.text, own_specials=False)
        self.cfg = SimpleNamespace(
            model_name=shape.name,
            n_layers=shape.num_layers,
            n_ctx=shape.max_seq_len,
            d_model=shape.d_model,
            d_vocab=size,
            d_vocab_out=size,
            attention_dir="causal",
            normalization_type="LN",
        )

        def draw_weights() -> None:
            self.embedding = nn.Parameter(0.1 * torch.randn(size, shape.d_model))
            self.unembedding = self.embedding
            if not shape.tie_weights:
                self.unembedding = nn.Parameter(0.1 * torch.randn(size, shape.d_model))
            self.blocks = nn.ModuleList(_Block(shape.d_model) for _ in range(shape.num_layers))

        drawn(seed, draw_weights)
        self.hook_embed = HookPoint()
        self.final_norm = nn.LayerNorm(shape.d_model)
        self.setup()
        self.eval()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    W_E = property(lambda self: self.embedding)
    W_U = property(lambda self: self.unembedding.T)
    b_U = property(lambda self: self.unembedding.new_zeros(self.cfg.d_vocab))

    def norm_at(self, layer: int, mlp_input: bool = False) -> Any:
        return self.final_norm if layer == self.cfg.n_layers else self.blocks[layer].norm

    def _pass(
        self,
        tokens: Int[Tensor, "batch pos"] | None,
        real: Bool[Tensor, "batch pos"] | None,
        resid: Float[Tensor, "batch pos d"] | None,
        layers: range,
        logits: bool,
    ) -> Tensor:
        patcher = patcher_of(self)
        real = None if real is None or real.all() else real
        patcher.run_eagerly(self.modules())
        stream = self.hook_embed(self.embedding[tokens]) if resid is None else resid
        for layer in layers:
            if torch.is_grad_enabled():
                # cuDNN has no backward pass in eval mode. With no dropout, the modes are alike.
                patcher.set(self.blocks[layer].lstm, "training", True)
            stream = self.blocks[layer](stream, real)
        return linear_in_fp32(self.final_norm(stream), self.unembedding, None) if logits else stream


class LstmRunner(Runner):
    def __init__(self, model: Lstm) -> None:
        super().__init__(model, model.codec, model.spec.model_dump())
        kinds = ["resid_pre", "mixer_out", "resid_post"]
        self.sites = {kind: RECURRENT_SITES[kind] for kind in kinds}
        self.units = {}
        self._can_skip = False  # PyTorch's LSTM does not show its cell state at each position.

    def _whole_pass(self, tokens: Int[Tensor, "batch pos"]) -> Logits:
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    def _forward(self, tokens: Int[Tensor, "batch pos"], part: Pass) -> Stream:
        resid = part.start.resid if part.start else None
        return self.model._pass(tokens, None, resid, part.layers(self.n_layers), logits=False)

    def _final_norm(self, resid: Stream) -> Stream:
        return self.model.final_norm(resid)

    def _unembed(self, normed: Stream, rows: Rows) -> Logits:
        return linear_in_fp32(normed, self.model.unembedding[rows], None)

    def receivers(self, layer: int) -> list[Receiver]:
        norm = self.model.blocks[layer].norm
        return [Receiver("mixer_in", "resid_pre", NORMED_INPUT.format(layer), norm)]

    def _mlp_or_mixer(self, layer: int) -> nn.Module:
        return self.model.blocks[layer].lstm

    def untrained(self, seed: int) -> Runner:
        return LstmRunner(Lstm(self.model.spec.but(task=None), seed).to(self.device))
