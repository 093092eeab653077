"""The interface of the gated activations."""

import math
from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from tandem.kernels.ops.base import Ops


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate^3) * up. First the gate is capped at `limit`, and up at both signs."""

    slope: float
    cubic: float
    limit: float = math.inf


SILU = Activation(1.0, 0.0)


TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class ActivationOps(Ops):
    @abstractmethod
    def act_and_mul(self, both: Tensor, activation: Activation) -> Tensor:
        """Float32 rows of gates and then ups, to the activation type. Unlike `gated_linear`, it allows a limit."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates), in the activation type as x is. The gates are float32."""
