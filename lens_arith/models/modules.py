"""Look into a user's modules, and change them only for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isfunction
from typing import Any

import torch
from transformer_lens.hook_points import HookPoint

_KNOWN_CODE = ("torch.", "transformer_lens.", "transformers.", "huggingface_hub.", "lens_arith.")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow one of an object's methods for the length of the block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Dropout off; each module's mode is put back afterwards."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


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
