"""How much room a device has."""

from typing import NamedTuple

import psutil
import torch


class Memory(NamedTuple):
    """In bytes."""

    free: int
    total: int


def memory_of(device: torch.device) -> Memory:
    """A CUDA card's own memory. Any other device is taken to share the machine's."""
    if device.type != "cuda":
        machine = psutil.virtual_memory()
        return Memory(machine.available, machine.total)
    free, total = torch.cuda.mem_get_info(device)
    # The driver counts PyTorch's cache as used, though new tensors can go there.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Memory(free + cached, total)


def free_memory(device: torch.device) -> int:
    return memory_of(device).free
