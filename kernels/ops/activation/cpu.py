"""Calls `csrc/activation.h`. `act_and_mul` runs the reference."""

import torch
from torch import Tensor, float32

from tandem.kernels.ops.activation.interface import TANH_GELU
from tandem.kernels.ops.activation.reference import ReferenceActivation
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of


class CpuActivation(ReferenceActivation, CpuLibrary):
    signatures = "gelu_gate pppiffffp>, sigmoid_gate pppip>"

    def gelu_gate(self, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        x, out = x.contiguous(), torch.empty_like(gates)
        inputs = (address_of(each, float32, *x.shape) for each in (x, gates))
        self._library.gelu_gate(self._pool, *inputs, x.numel(), scale, *TANH_GELU, out.data_ptr())
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(x)
        inputs = (address_of(each, float32, *x.shape) for each in (x, gates))
        self._library.sigmoid_gate(self._pool, *inputs, x.numel(), out.data_ptr())
        return out
