"""Copies between host and device that never make the host wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[float] | np.ndarray, into: Tensor) -> Tensor:
    staged = torch.as_tensor(values, dtype=into.dtype)
    # torch keeps a pinned block from being used again until the copy has run.
    return into.copy_(staged.pin_memory() if into.is_cuda else staged, non_blocking=True)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def done(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors

    def wait(self) -> list[list]:
        return [tensor.tolist() for tensor in self.tensors()]
