"""The interface of hyper-connections, which keep several residual streams in place of one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops

NUM_STREAMS = 4


@dataclass(frozen=True)
class HyperConnectionWeights:
    """How a branch reads STREAMS residuals, and writes to them. Tensors are float32.

    A projection of all streams gives a weight for reading each; then, unless the head is the reader, one for writing to
    each, and a matrix [from, to] by which they are mixed meanwhile.
    """

    projection: Tensor  # [weights, STREAMS * width]
    scales: Tensor  # [3], one for each kind of weight; the head has [1]
    biases: Tensor  # [weights]
    rounds: int  # of Sinkhorn's balancing of the matrix
    floor: float  # keeps weights and divisors above zero
    epsilon: float  # of both norms: the one before the projection, and the one of what is read


class HyperConnectionOps(Ops):
    @abstractmethod
    def hc_pre(
        self,
        streams: Tensor,
        terms: Sequence[Tensor],
        shares: Tensor | None,
        mixing: HyperConnectionWeights,
        norm: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`hc_post`, if there are terms. Then the norm of what a branch reads, in the activation type; and its
        `shares`: float32 [rows, 1 + STREAMS, STREAMS], the weights for writing and the matrix; undefined for a head.
        """

    @abstractmethod
    def hc_post(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        """Mix float32 [rows, STREAMS * width] in place, and add the sum of one or two terms, as `hc_pre` said."""
