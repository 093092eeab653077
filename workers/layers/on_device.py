"""A branch that lives on another device of the same process, as the layers of a split drafter do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.batch import Batch, to_device
from tandem.workers.layers.attention import Storing
from tandem.workers.models.architecture import Forward, Loaded, Sublayer
from tandem.workers.weights.loader import WeightLoader


class OnDevice:
    """The residual and the norms stay at home. Only the branch's input and its term travel."""

    def __init__(self, branch: Sublayer, loader: WeightLoader) -> None:
        """Loads it at once, into the memory that has just been taken on its device."""
        self._branch, self._device, earlier_states = branch, loader.kernels.device, len(loader.slot_states)
        with current(self._device):
            self._loaded = branch.load(loader)
        self._states = loader.slot_states[earlier_states:]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._branch, name)

    def load(self, loader: WeightLoader) -> Forward | Loaded:
        home, loaded = loader.kernels.device, self._loaded
        loader.slot_states += self._states
        if not isinstance(loaded, Loaded):
            return self._called_from(home, loaded)
        return Loaded(
            norms=loaded.norms.to(home),
            terms=tuple(self._called_from(home, term) for term in loaded.terms),
            closing=to_device(loaded.closing, home) if loaded.closing else None,
            mixing=to_device(loaded.mixing, home) if loaded.mixing else None,
        )

    def _called_from(self, home: torch.device, loaded: Forward | None) -> Forward:
        assert loaded, "a drafter's branch is whole"
        there = self._device

        def travel(function: Callable[[Tensor, Batch], Any], x: Tensor, batch: Batch) -> Any:
            with current(there):
                return function(x.to(there), to_device(batch, there))

        def forward(x: Tensor, batch: Batch) -> Tensor:
            return travel(loaded, x, batch).to(home)

        if isinstance(loaded, Storing):
            return Storing(forward, lambda x, batch: travel(loaded.store, x, batch))
        return forward


def current(device: torch.device) -> AbstractContextManager:
    """Kernels are loaded and launched on the current card."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
