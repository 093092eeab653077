"""Asynchronous copies between the host and the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[float] | np.ndarray, into: Tensor) -> Tensor:
    """Start copying `values` into a tensor, and return that tensor."""
    staged = torch.as_tensor(values, dtype=into.dtype)
    # torch does not reuse a pinned block until its copy has run.
    return into.copy_(staged.pin_memory() if into.is_cuda else staged, non_blocking=True)


class Download:
    """A copy of tensors to the host, which starts at once and can be waited for later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def tensors(self) -> list[Tensor]:
        """Wait for the copy, and return the host tensors."""
        if self._event is not None:
            self._event.synchronize()
        return self._tensors

    def wait(self) -> list[list]:
        """Wait for the copy, and return the tensors as lists."""
        return [tensor.tolist() for tensor in self.tensors()]
