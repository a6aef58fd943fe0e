"""The runner for wrapped transformers models."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lens_arith.core.errors import InputError
from lens_arith.core.sites import Site
from lens_arith.models.adapters.adapter import Adapter
from lens_arith.models.adapters.call import Call
from lens_arith.models.adapters.wiring import Wiring, submodule
from lens_arith.models.loans import borrowing
from lens_arith.models.modules import drawn
from lens_arith.models.ports import INLET, Port, matrix_of
from lens_arith.models.runner import Pass, Runner, through_norm


class _Finished(Exception):
    """Carries the last wanted block's output out of the model's own forward."""


class AdapterRunner(Runner):
    def __init__(self, model: Adapter) -> None:
        cfg, self.family = model.cfg, model.family
        settings = {k: v for k, v in model.hf_model.config.to_dict().items() if k[0] != "_"}
        settings.pop("transformers_version", None)
        super().__init__(model, model.codec, settings | {"family": repr(self.family)})
        self.sites = model.sites
        self._cap = getattr(model.hf_model.config, "final_logit_softcapping", None)
        self.additive = not (self._cap or self.family.closing_norm)
        self.logit_shift = 1 if self.causal else self.family.logit_shift
        self.units = dict.fromkeys(["q", "pattern", "head"], cfg.n_heads)
        self.units |= dict.fromkeys(["k", "v"], cfg.n_key_value_heads) | {"neuron": cfg.d_mlp}

    @property
    def skips_positions(self) -> bool:
        # These kinds of RoPE change with the length of the whole sequence.
        rope = str(getattr(self.model.base.config, "rope_parameters", ""))
        return super().skips_positions and "dynamic" not in rope and "longrope" not in rope

    def width(self, kind: str, length: int) -> int:
        if self.family.mixer == "attention" or kind not in ("past", "ssm_state"):
            return super().width(kind, length)
        mixer = self.model.layers[0].mixer
        return mixer.intermediate_size * (mixer.ssm_state_size + 1)

    def _forward(
        self, tokens: Int[Tensor, "batch pos"], part: Pass, implicit: Any = None
    ) -> Tensor:
        model, start = self.model, part.start
        if not self.plain and implicit is None:
            return model(tokens, attention_mask=torch.ones_like(tokens))
        wanted = range(self.n_layers)[start.layer if start else 0 : part.stop]
        if start and not wanted:
            return start.resid
        blocks, offset = model.layers, part.past.offset if part.past else 0
        wiring = Wiring(model, self.loan, Call(None, part.past, part.record, implicit))
        if start:
            self._skip_to(wiring, start.layer, start.resid, start.z)
        wiring.connect(wanted, len(tokens))
        if part.keep and part.keep < tokens.shape[1] and wanted[-1] == self.n_layers - 1:
            self._narrow(wiring, blocks[-1], part.keep, tokens.shape[1])
        wiring.after(blocks[wanted[-1]], _finish)
        places = torch.arange(offset, offset + tokens.shape[1], device=tokens.device)
        try:
            model.call(model.base, tokens, places.expand_as(tokens))
        except _Finished as finished:
            return finished.args[0]
        raise InputError(f"The model never ran its block {wanted[-1]}.")

    def _skip_to(self, wiring: Wiring, layer: int, resid: Tensor, z: Tensor | None) -> None:
        blocks, family = self.model.layers, self.family
        output = (resid, None) if family.returns_tuple else resid
        for index in range(layer):
            self.loan.replace(blocks[index], "forward", lambda *_, **__: output)
        wiring.before(blocks[layer], lambda _: resid)
        if z is not None:
            inside = family.out.startswith(family.attention + ".")
            out = blocks[layer].get_submodule(family.out) if inside else torch.nn.Identity()
            attention = blocks[layer].get_submodule(family.attention)
            self.loan.replace(
                attention, "forward", lambda *_, **__: (out(z.flatten(2).contiguous()), None)
            )

    def _narrow(self, wiring: Wiring, block: Any, keep: int, length: int) -> None:
        """Run the last block's output projection and MLP on the kept positions only."""
        for path in filter(None, [self.family.out, self.family.mlp]):
            wiring.before(block.get_submodule(path), lambda x: x[:, -keep:])
            wiring.after(block.get_submodule(path), lambda x: F.pad(x, (0, 0, length - keep, 0)))

    @borrowing
    def leaving(self, layer: int, resid_post: Float[Tensor, "batch pos d"]) -> Tensor:
        norm = self.family.closing_norm
        return self.model.layers[layer].get_submodule(norm)(resid_post) if norm else resid_post

    @borrowing
    def project(
        self, resid: Float[Tensor, "batch pos d"], rows: slice | Int[Tensor, " token"]
    ) -> Float[Tensor, "batch pos token"]:
        hf, head, hidden = self.model.hf_model, self._head(), resid
        if self.family.final_norm:
            hidden = self.model.base.get_submodule(self.family.final_norm)(hidden)
        if self.family.before_head:
            hidden = hf.get_submodule(self.family.before_head)(hidden)
        bias = None if head.bias is None else head.bias[rows]
        logits = F.linear(hidden.to(head.weight.dtype), head.weight[rows], bias)
        return self._cap * torch.tanh(logits / self._cap) if self._cap else logits

    def unembed(
        self, hidden: Float[Tensor, "batch pos d"], token_ids: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "batch pos token"]:
        self._head()
        return super().unembed(hidden, token_ids)

    def _head(self) -> Any:
        if (head := self.model.hf_model.get_output_embeddings()) is None:
            raise InputError(
                "This model has no language-model head, so it gives no answers. "
                "Its activations can still be read and probed."
            )
        return head

    @borrowing
    def head_outputs(
        self, layer: int, z: Float[Tensor, "batch pos head d_head"]
    ) -> Float[Tensor, "batch pos head d"]:
        block = self.model.layers[layer]
        out = block.get_submodule(self.family.out)
        weights = matrix_of(out, z.flatten(2))
        outputs = torch.einsum("bphk,hkd->bphd", z, weights.unflatten(0, z.shape[2:]))
        if self.family.attn_out is None:
            return outputs
        return through_norm(outputs, out(z.flatten(2)), block.get_submodule(self.family.attn_out))

    def ports(self, layer: int) -> list[Port]:
        family, block, inlet = self.family, self.model.layers[layer], INLET.format(layer)
        if family.closing_norm:
            raise InputError(
                f"{self.model.cfg.model_name} has no edges: its blocks norm the stream itself, so "
                "that is no sum of what its components wrote."
            )

        def norm(path: str | None) -> Any:
            return partial(
                self.loan.during, submodule(block, path) if path else torch.nn.Identity()
            )

        first = norm(family.first_norm)
        if family.mixer != "attention":
            return [Port("mixer_in", "resid_pre", inlet, first)]
        ports = [
            Port(k, "resid_pre", self.sites[k].name(layer), first, partial(self._reads, layer, k))
            for k in "qkv"
        ]
        stream = "resid_mid" if "resid_mid" in self.sites else "resid_pre"
        return [
            *ports,
            Port("mlp_in", stream, inlet, norm(family.second_norm or family.first_norm)),
        ]

    @borrowing
    def _reads(self, layer: int, kind: str) -> Float[Tensor, "head d d_head"]:
        paths, cfg, which = self.family.qkv, self.model.cfg, "qkv".index(kind)
        projection = self.model.layers[layer].get_submodule(paths[which % len(paths)])
        weights = matrix_of(
            projection, torch.empty(cfg.d_model, dtype=cfg.dtype, device=cfg.device)
        )
        if len(paths) == 3:
            return weights.unflatten(1, (-1, cfg.d_head)).transpose(0, 1)
        apart = f"stream ({self.family.fused}) -> qkv head stream d"
        return einops.rearrange(weights, apart, qkv=3, d=cfg.d_head)[which]

    def inlet(self, layer: int) -> torch.nn.Module:
        return submodule(self.model.layers[layer], self.family.mlp or "mixer")

    @borrowing
    def attention(
        self, tokens: Int[Tensor, "batch pos"], layers: Sequence[int]
    ) -> list[Float[Tensor, "batch head query key"]]:
        if self.family.mixer == "attention":
            return super().attention(tokens, layers)
        for layer in layers:
            self.hook_name(Site("mixer_out", layer))
        implicit: dict[int, Tensor] = {}
        self._set_mode()
        self._forward(tokens.to(self.device), Pass(stop=max(layers) + 1), implicit)
        return [implicit[layer] for layer in layers]

    def untrained(self, seed: int) -> Runner:
        hf = self.model.hf_model
        config = copy.deepcopy(hf.config)
        fresh = drawn(seed, lambda: type(hf.base_model)._from_config(config, dtype=hf.dtype))
        return AdapterRunner(Adapter(fresh.to(self.device).eval(), self.codec, self.family))


def _finish(hidden: Tensor) -> Tensor:
    raise _Finished(hidden)


@borrowing
def verify(model: Adapter) -> None:
    """Check a row that a user added against the model's own forward pass."""
    runner = AdapterRunner(model)
    runner.loan.stop_dropout(model.modules())
    tokens = torch.arange(1, 7, device=runner.device)[None] % runner.d_vocab
    names = {kind: layout.name(0) for kind, layout in runner.sites.items()}
    with runner.inference():
        seen, hidden = runner.read(tokens, names.values())
        own = model.hf_model(input_ids=tokens)[0]
        checks: dict[str, tuple[Any, Any]] = {}
        if model.hf_model.get_output_embeddings() is not None:
            checks["its logits differ from the model's own"] = runner.unembed(hidden), own
    if not model.family.closing_norm:
        added = [
            seen[names[k]] for k in ("resid_pre", "attn_out", "mlp_out", "mixer_out") if k in names
        ]
        checks["its residual stream does not add up"] = sum(added), seen[names["resid_post"]]
    if "resid_mid" in names:
        middle = seen[names["resid_pre"]] + seen[names["attn_out"]]
        checks["its resid_mid is not resid_pre + attn_out"] = middle, seen[names["resid_mid"]]
    tolerance = 1e-4 if own.dtype.itemsize > 2 else 5e-2
    for fault, (ours, theirs) in checks.items():
        if (ours - theirs).abs().max() > tolerance * theirs.abs().max():
            raise InputError(f"The added row does not describe {model.cfg.model_name}: {fault}.")
