"""Runs a sublayer on another device of the same process, as a drafter that is split by layers needs."""

import functools
import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.batch import Batch, to_device
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer
from tandem.workers.weights.loader import WeightLoader

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_PROBE_SIZES = (1024, 1 << 18)


class OnDevice:
    """Stands in for a sublayer that is already loaded on another device.

    The residual stream and the norms stay on the model's main device. Only the input and the output are copied.
    """

    def __init__(self, sublayer: Sublayer, loader: WeightLoader, kv_cache: KVCache) -> None:
        """Load the sublayer at once, into the memory that was just reserved on its device."""
        self._sublayer, self._device = sublayer, loader.kernels.device
        with device_guard(self._device):
            self._loaded = sublayer.load(loader, kv_cache)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sublayer, name)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        main, loaded = loader.kernels.device, self._loaded
        via = None if copies_work(main, self._device) else _HOST
        return LoadedSublayer(
            norm=_copy(loaded.norm, main, via),
            modules=tuple(_RemoteModule(each, self._device, via) if each else None for each in loaded.modules),
            post_norm=_copy(loaded.post_norm, main, via) if loaded.post_norm else None,
            hyper_connection=_copy(loaded.hyper_connection, main, via) if loaded.hyper_connection else None,
        )


@dataclass(frozen=True)
class _RemoteModule(Module):
    module: Module
    device: torch.device
    via: torch.device | None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        with device_guard(self.device):
            output = self.module(_copy(x, self.device, self.via), _copy(batch, self.device, self.via))
        return _copy(output, x.device, self.via)

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        with device_guard(self.device):
            self.module.store_kv(_copy(x, self.device, self.via), _copy(batch, self.device, self.via))


@functools.cache
def copies_work(one: torch.device, other: torch.device) -> bool:
    """Test direct copies in both directions. They lose the data where peer access is advertised but broken."""
    if one == other:
        return True
    for size in _PROBE_SIZES:
        for start, (source, target) in enumerate([(one, other), (other, one)], 1):
            values = torch.arange(start, start + size, dtype=torch.int32)
            if not values.to(source).to(target).to(_HOST).equal(values):
                log.warning(
                    "Copies from %s to %s come out wrong, so the drafter's go through the host.", source, target
                )
                return False
    return True


def _copy(value: Any, device: torch.device, via: torch.device | None) -> Any:
    """Copy a tensor, or a record's tensors."""
    for stop in (via, device) if via else (device,):
        value = value.to(stop) if isinstance(value, Tensor) else to_device(value, stop)
    return value


def device_guard(device: torch.device) -> AbstractContextManager:
    """Make a GPU the current one, since kernels are loaded and launched on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
