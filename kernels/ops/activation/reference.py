"""The gated activations in plain torch."""

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import TANH_GELU, Activation, ActivationOps


class ReferenceActivation(ActivationOps):
    def act_and_mul(self, both: Tensor, activation: Activation) -> Tensor:
        return torch.stack([activate(gate, up, activation) for gate, up in both.unflatten(1, (2, -1))])

    def gelu_gate(self, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        return torch.stack([activate(scale * gate, row, TANH_GELU) for row, gate in zip(x, gates, strict=True)])

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * torch.stack([row.sigmoid() for row in gates])


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit = activation
    gate = gate.clamp(max=limit)
    return gate * (slope * gate + cubic * gate**3).sigmoid() * up.clamp(-limit, limit)
