"""Launches `csrc/activation.cu`."""

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import Activation, ActivationOps
from tandem.kernels.runtime.launch import Kernel, Launcher

_ACT_AND_MUL = Kernel("activation.cu", "act_and_mul<128>", 4)
_GELU_GATE = Kernel("activation.cu", "gelu_gate<64>", warps=2)
_SIGMOID_GATE = Kernel("activation.cu", "sigmoid_gate<128>", warps=4)


class CudaActivation(ActivationOps):
    launch: Launcher

    def act_and_mul(self, both: Tensor, activation: Activation) -> Tensor:
        tokens, width = len(both), both.shape[1] // 2
        out = both.new_empty(tokens, width, dtype=torch.float16)
        self.launch(_ACT_AND_MUL, (tokens, -(-width // (2 * 128)), 1), both, out, width, *map(float, activation))
        return out

    def gelu_gate(self, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        (tokens, width), out = gates.shape, torch.empty_like(gates, dtype=torch.float16)
        self.launch(_GELU_GATE, (tokens, -(-width // (4 * 64)), 1), x, gates, out, width, x.stride(0), float(scale))
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self.launch(_SIGMOID_GATE, (-(-x.numel() // (4 * 128)), 1, 1), x, gates, out, x.numel())
        return out
