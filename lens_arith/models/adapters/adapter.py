"""A `HookedRootModule` over a user's own transformers model."""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from lens_arith.core.errors import InputError
from lens_arith.core.sites import ATTENTION_SITES, RECURRENT_SITES, Layout
from lens_arith.models.adapters.call import Call
from lens_arith.models.adapters.families import Family
from lens_arith.models.adapters.mamba import CARRIED
from lens_arith.models.adapters.wiring import Wiring, submodule
from lens_arith.models.interface import Strict
from lens_arith.models.loans import Borrowable, borrowing, loan_of
from lens_arith.models.text import Codec

_UNLIMITED = 2**20


@dataclass
class AdapterConfig:
    """The fields of TransformerLens's config that have a meaning for every family."""

    model_name: str
    n_layers: int
    d_model: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_mlp: int
    d_vocab: int
    d_vocab_out: int
    n_ctx: int
    attention_dir: str
    _model: Any = field(repr=False, compare=False)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.dtype


class Adapter(Strict, Borrowable, HookedRootModule):
    """The model is wired to the hook points only while a pass runs, so it is never changed."""

    hook_pos_embed: HookPoint

    def __init__(self, model: Any, codec: Codec, family: Family) -> None:
        HookedRootModule.__init__(self)
        base = submodule(model.base_model, family.base)
        self.family, self.codec, self.tokenizer = family, codec, codec.tokenizer
        self.cfg = _config(model, base, family)
        self.sites = sites_of(family, base.config)
        self.hook_embed = HookPoint()
        if family.positions:
            self.hook_pos_embed = HookPoint()
        self.blocks = nn.ModuleList(self._block_points() for _ in range(self.cfg.n_layers))
        self.setup()
        self.eval()
        self.hf_model = model  # Only now: `setup` and `eval` would write to its modules.

    def _block_points(self) -> nn.Module:
        paths = [layout.hook for layout in self.sites.values()]
        if self.family.mixer == "attention":
            paths += ["attn.hook_attn_scores"]
            paths += [] if self.family.positions else ["attn.hook_rot_q", "attn.hook_rot_k"]
        block = nn.Module()
        for path in paths:
            owner, _, name = path.rpartition(".")
            if owner and not hasattr(block, owner):
                block.add_module(owner, nn.Module())
            block.get_submodule(owner).add_module(name, HookPoint())
        return block

    @property
    def base(self) -> Any:
        return self.hf_model.base_model.get_submodule(self.family.base)

    @property
    def layers(self) -> Any:
        return self.base.get_submodule(self.family.blocks)

    @borrowing
    def forward(
        self,
        input: str | list[str] | Int[Tensor, "*batch pos"],
        *,
        attention_mask: Int[Tensor, "*batch pos"] | None = None,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
    ) -> Float[Tensor, "batch pos d_vocab"]:
        """The logits; for a model with no head, its last hidden state."""
        texts = isinstance(input, str) or (isinstance(input, list) and isinstance(input[0], str))
        tokens = self.to_tokens(input, prepend_bos, padding_side) if texts else input  # type: ignore[arg-type]
        tokens = torch.atleast_2d(torch.as_tensor(tokens, device=self.cfg.device))
        if (
            tokens.ndim > 2
            or tokens.is_floating_point()
            or not 0 < tokens.shape[1] <= self.cfg.n_ctx
        ):
            raise InputError(
                f"Expected token ids of shape [batch, pos], with pos up to the context of "
                f"{self.cfg.n_ctx}, got {tokens.dtype} {list(tokens.shape)}."
            )
        if attention_mask is None:
            real = self._unpadded(tokens, padding_side or self.tokenizer.padding_side)
        else:
            real = torch.atleast_2d(attention_mask).to(tokens.device).bool()
        loan = loan_of(self)
        if not self.training:
            loan.stop_dropout(self.modules())
        wiring = Wiring(self, loan, Call(None if real.all() else real))
        wiring.connect(range(self.cfg.n_layers), len(tokens))
        return self.call(self.hf_model, tokens, (real.cumsum(1) - 1).clamp(min=0))[0]

    def call(self, module: Any, tokens: Int[Tensor, "batch pos"], places: Tensor) -> Any:
        placed = {"position_ids": places} if self.family.mixer == "attention" else {}
        return module(input_ids=tokens, use_cache=False, **placed)

    def _unpadded(self, tokens: Int[Tensor, "batch pos"], side: str) -> Bool[Tensor, "batch pos"]:
        """Padding is the run of pad tokens at the tokenizer's side, less a start token in it."""
        if len(tokens) == 1 or (side == "right" and self.cfg.attention_dir == "causal"):
            return torch.ones_like(tokens, dtype=torch.bool)
        text = tokens != self.codec.pad
        if side == "right":
            return text.flip(1).cumsum(1).flip(1) > 0
        if self.codec.opening == [self.codec.pad]:
            text[:, :-1] |= text[:, 1:].clone()
        return text.cumsum(1) > 0

    @borrowing
    def run_with_cache(
        self,
        *args: Any,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> Any:
        out, cache = super().run_with_cache(*args, remove_batch_dim=remove_batch_dim, **kwargs)
        for name, cached in cache.items():
            # After an edit, the cache should hold the states that followed from it.
            carried = (
                self.hook_dict[name].ctx.pop(CARRIED, None) if name in self.hook_dict else None
            )
            if carried is not None and carried.numel() == cached.numel():
                cache[name] = carried.view_as(cached).to(cached)
        if return_cache_object:
            return out, ActivationCache(cache, self, has_batch_dim=not remove_batch_dim)
        return out, cache

    def to_string(self, tokens: Any) -> Any:
        tokens = torch.as_tensor(tokens)
        if tokens.ndim > 1:
            return [self.to_string(row) for row in tokens]
        return self.codec.decode(tokens.reshape(-1).tolist())


def sites_of(family: Family, config: Any) -> dict[str, Layout]:
    if family.mixer != "attention":
        return {k: s for k, s in RECURRENT_SITES.items() if k != "head" or family.mixer == "mamba2"}
    parallel = family.second_norm is None or getattr(config, "use_parallel_residual", False)
    absent = {"router", "resid_mid"} if parallel else {"router"}
    return {kind: layout for kind, layout in ATTENTION_SITES.items() if kind not in absent}


def _config(model: Any, base: Any, family: Family) -> AdapterConfig:
    config, blocks = base.config, submodule(base, family.blocks)
    if getattr(config, "add_cross_attention", False):
        raise InputError("Models with cross-attention are not supported.")
    heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", 0)
    d_mlp = 0
    if family.mixer == "attention":
        for path in (
            *family.qkv,
            family.attention,
            family.out,
            family.second_norm,
            family.attn_out,
            family.mlp_out,
        ):
            submodule(blocks[0], path or "")
        down = submodule(blocks[0], family.down)
        d_mlp = getattr(down, "in_features", None) or down.weight.shape[0]  # GPT-2's is transposed.
    # BERT can be configured as a decoder, and Gemma 3 as an encoder.
    causal = family.causal or (family.logit_shift == 0 and getattr(config, "is_decoder", False))
    causal = causal and not getattr(config, "use_bidirectional_attention", False)
    return AdapterConfig(
        model_name=model.name_or_path or config.model_type,
        n_layers=len(blocks),
        d_model=config.hidden_size,
        n_heads=heads,
        n_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        d_head=getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 0),
        d_mlp=d_mlp,
        d_vocab=config.vocab_size,
        d_vocab_out=config.vocab_size,
        n_ctx=getattr(config, "max_position_embeddings", _UNLIMITED),
        attention_dir="causal" if causal else "bidirectional",
        _model=model,
    )
