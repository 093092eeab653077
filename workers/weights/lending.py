"""A shard's weights, read in place by the drafter's process on the same device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tandem.workers.device import host_memory
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

# By weight: a function and its arguments, which give its packed bytes. They are pickled on the way, and used once.
WeightHandles = dict[str, tuple[Callable[..., Tensor], tuple]]


class WeightLender:
    """Make it before the model is loaded, which then uses the same bytes."""

    def __init__(self, loader: WeightLoader, weights: Sequence[WeightSpec], across_processes: bool) -> None:
        self.packed: dict[str, Tensor] = {}
        self._addresses: dict[str, host_memory.Address] = {}
        for parameter in weights:
            packed = loader.kernels.packed(loader.matrix(parameter))
            if across_processes and not packed.is_cuda:
                shared, self._addresses[parameter.name] = host_memory.share(packed.nbytes)
                packed = shared.view(packed.shape).copy_(packed)
                loader.borrow(parameter, packed)
            self.packed[parameter.name] = packed

    def handles(self) -> WeightHandles:
        """On a GPU, through CUDA IPC."""
        return {
            name: reduce_tensor(packed) if packed.is_cuda else (_attach, (self._addresses[name], packed.shape))
            for name, packed in self.packed.items()
        }


def open_handles(loans: WeightHandles) -> dict[str, Tensor]:
    return {name: function(*arguments) for name, (function, arguments) in loans.items()}


def _attach(address: host_memory.Address, shape: torch.Size) -> Tensor:
    return host_memory.attach(address).view(shape)
