"""The interface of the gated activations."""

import math
from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from tandem.kernels.ops.base import Ops


class Activation(NamedTuple):
    """The activation is gate * sigmoid(slope * gate + cubic * gate^3) * up.

    Before that, gate is clamped to at most `limit`, and up to ±`limit`.
    """

    slope: float
    cubic: float
    limit: float = math.inf


SILU = Activation(1.0, 0.0)


TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class ActivationOps(Ops):
    @abstractmethod
    def act_and_mul(self, both: Tensor, activation: Activation) -> Tensor:
        """Return activation(gate, up) in the activation type. Each float32 row of `both` holds gate and then up.

        Unlike `gated_linear`, this supports an activation with a limit.
        """

    @abstractmethod
    def gelu_gate(self, x: Tensor, gates: Tensor, scale: float) -> Tensor:
        """Return x * gelu(scale * gates) in the activation type. Both are float32, and x may have strided rows."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Return x * sigmoid(gates). The gates are float32, and x and the result have the activation type."""
