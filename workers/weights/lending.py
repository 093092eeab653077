"""Shares a shard's weights, without a copy, with the drafter's process on the same device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tandem.workers.device import host_memory
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

# Each weight maps to a function and its arguments, which return its packed bytes. A handle is pickled and opened once.
WeightHandles = dict[str, tuple[Callable[..., Tensor], tuple]]


class WeightLender:
    """Loads the weights that a drafter shares with this shard, and gives out handles to their memory.

    Create it before the model is loaded, so that the model uses the shared bytes too.
    """

    def __init__(self, loader: WeightLoader, weights: Sequence[WeightSpec], across_processes: bool) -> None:
        self.packed: dict[str, Tensor] = {}
        self._addresses: dict[str, host_memory.Address] = {}
        for weight in weights:
            packed = loader.kernels.packed(loader.matrix(weight))
            if across_processes and not packed.is_cuda:
                shared, self._addresses[weight.name] = host_memory.share(packed.nbytes)
                packed = shared.view(packed.shape).copy_(packed)
                loader.borrow(weight, packed)
            self.packed[weight.name] = packed

    def handles(self) -> WeightHandles:
        """Return a CUDA IPC handle for each weight on a GPU, and a shared-memory address for each one on the CPU."""
        return {
            name: reduce_tensor(packed) if packed.is_cuda else (_attach, (self._addresses[name], packed.shape))
            for name, packed in self.packed.items()
        }


def open_handles(handles: WeightHandles) -> dict[str, Tensor]:
    return {name: function(*arguments) for name, (function, arguments) in handles.items()}


def _attach(address: host_memory.Address, shape: torch.Size) -> Tensor:
    return host_memory.attach(address).view(shape)
