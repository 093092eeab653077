"""A shard's weights, read in place by the drafter's process on the same device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tandem.workers import host_memory
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader

# By weight: a function and its arguments, which give its packed bytes. They are pickled on the way, and used once.
Loans = dict[str, tuple[Callable[..., Tensor], tuple]]


class Lender:
    """Make it before the model is loaded, which then uses the same bytes."""

    def __init__(self, loader: Loader, parameters: Sequence[Parameter], across_processes: bool) -> None:
        self.packed: dict[str, Tensor] = {}
        self._addresses: dict[str, host_memory.Address] = {}
        for parameter in parameters:
            packed = loader.kernels.packed(loader.matrix(parameter))
            if across_processes and not packed.is_cuda:
                shared, self._addresses[parameter.name] = host_memory.share(packed.nbytes)
                packed = shared.view(packed.shape).copy_(packed)
                loader.borrow(parameter, packed)
            self.packed[parameter.name] = packed

    def loans(self) -> Loans:
        """On a GPU, through CUDA IPC."""
        return {
            name: reduce_tensor(packed) if packed.is_cuda else (_attach, (self._addresses[name], packed.shape))
            for name, packed in self.packed.items()
        }


def take_up(loans: Loans) -> dict[str, Tensor]:
    return {name: function(*arguments) for name, (function, arguments) in loans.items()}


def _attach(address: host_memory.Address, shape: torch.Size) -> Tensor:
    return host_memory.attach(address).view(shape)
