"""Calls `csrc/activation.h`. `act_and_mul` runs the reference."""

import torch
from torch import Tensor, float32

from tandem.kernels.ops.activation.reference import ReferenceActivation
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of


class CpuActivation(ReferenceActivation, CpuLibrary):
    signatures = "sigmoid_gate pppip>"

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(x)
        inputs = (address_of(each, float32, *x.shape) for each in (x, gates))
        self._library.sigmoid_gate(self._pool, *inputs, x.numel(), out.data_ptr())
        return out
