"""Runs a sublayer on another device of the same process, as a drafter that is split by layers needs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.batch import Batch, to_device
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer
from tandem.workers.weights.loader import WeightLoader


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
        return LoadedSublayer(
            norm=loaded.norm.to(main),
            modules=tuple(_RemoteModule(each, self._device) if each else None for each in loaded.modules),
            post_norm=to_device(loaded.post_norm, main) if loaded.post_norm else None,
            hyper_connection=to_device(loaded.hyper_connection, main) if loaded.hyper_connection else None,
        )


@dataclass(frozen=True)
class _RemoteModule(Module):
    module: Module
    device: torch.device

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        with device_guard(self.device):
            output = self.module(x.to(self.device), to_device(batch, self.device))
        return output.to(x.device)

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        with device_guard(self.device):
            self.module.store_kv(x.to(self.device), to_device(batch, self.device))


def device_guard(device: torch.device) -> AbstractContextManager:
    """Make a GPU the current one, since kernels are loaded and launched on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
