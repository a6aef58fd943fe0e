"""A stand-in for an accelerator, to find tensors that are left on the wrong device.

Everything is computed on the CPU. A storage that was sent to `FAR` is marked, its tensors say that
they are there, and an operation on both marked and unmarked tensors fails, as a real one would.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FAR = torch.device("mps", 0)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_MAY_MIX = (Tensor.copy_, Tensor.expand_as, Tensor.view_as, torch._has_compatible_shallow_copy_type)


def _is_far(tensor):
    return getattr(tensor.untyped_storage(), "far", False)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _placed(values, far):
    for tensor in _tensors(values):
        if far and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        tensor.untyped_storage().far = far
    return values


class SecondDevice(TorchFunctionMode):
    fetched = 0
    """The bytes that were copied back to the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == Tensor.device.__get__:
            return FAR if _is_far(args[0]) else func(*args)
        if func in (Tensor.to, Tensor.cpu):
            return self._move(*args, **kwargs) if func is Tensor.to else self._move(args[0], "cpu")
        if func == Tensor.data.__set__ or func in _MAY_MIX:
            return func(*args, **kwargs)
        if (place := kwargs.get("device")) is not None and torch.device(place).type != "meta":
            made = func(*args, **kwargs | {"device": "cpu"})
            far = torch.device(place).type == FAR.type
            shared = func is torch.as_tensor and _is_far(made) != far
            return _placed(made.clone() if shared else made, far)
        given = _tensors((args, kwargs))
        if not any(map(_is_far, given)):
            return func(*args, **kwargs)
        # A number may be anywhere, and so may the index into a tensor on the device.
        bound = _tensors([args[0], *args[2:]]) if func in _INDEXING else given
        mixed = any(own.ndim and not _is_far(own) for own in bound)
        if mixed or func in (Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"{func.__name__} was given a tensor on the wrong device.")
        return _placed(func(*args, **kwargs), True)

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        far = _is_far(tensor) if device is None else device.type == FAR.type
        if args and isinstance(args[0], Tensor):
            far = _is_far(args[0])
        if _is_far(tensor) and not far:
            self.fetched += tensor.nbytes
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy or far != _is_far(tensor)), far)
