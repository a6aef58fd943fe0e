"""Build modules from a seed, and look into a user's."""

from collections.abc import Callable
from inspect import isfunction
from threading import RLock
from typing import Any, TypeVar

import torch
from transformer_lens.hook_points import HookPoint

T = TypeVar("T")
_DRAWING = RLock()
_KNOWN_CODE = (
    *("torch.", "transformer_lens.", "transformers.", "huggingface_hub.", "lens_arith."),
    *("peft.tuners.lora.", "peft.tuners.tuners_utils"),
)


def drawn(seed: int, build: Callable[[], T]) -> T:
    """Call `build` with PyTorch's global generator seeded, one thread at a time."""
    with _DRAWING, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        return build()


def runs_user_code(model: torch.nn.Module) -> bool:
    """Whether any part is hooked, patched, or of a class with methods that we do not know."""

    def foreign(thing: Any) -> bool:
        return not str(getattr(thing, "__module__", "")).startswith(_KNOWN_CODE)

    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    if any(foreign(cls) and any(map(isfunction, vars(cls).values())) for cls in classes):
        return True
    return any(
        (isinstance(module, HookPoint) and module._forward_hooks)
        or any(map(foreign, [module.forward, *module._forward_hooks.values()]))
        or module._forward_pre_hooks
        or any(callable(v) and hasattr(type(module), k) for k, v in vars(module).items())
        for module in model.modules()
    )


def is_hooked(point: torch.nn.Module) -> bool:
    return bool(point._forward_hooks or point._backward_hooks or point._forward_pre_hooks)


def is_bare(module: torch.nn.Module) -> bool:
    """Whether it computes just what its class does."""
    return not is_hooked(module) and "forward" not in vars(module)


def through(part: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Call one part of a model whose layers may be on several devices."""
    return part(x.to(next(part.parameters(), x).device)).to(x.device)
