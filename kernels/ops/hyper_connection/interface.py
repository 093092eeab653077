"""The interface of hyper-connections, which keep several residual streams in place of one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops

NUM_STREAMS = 4


@dataclass(frozen=True)
class HyperConnectionWeights:
    """The weights that decide how a sublayer reads and writes the residual streams. Tensors are float32.

    A projection of all streams gives a weight for reading each stream. For every reader but the LM head, it also gives
    a weight for writing to each stream, and a matrix [from, to] that mixes the streams.
    """

    projection: Tensor  # [weights, NUM_STREAMS * hidden_size]
    scales: Tensor  # [3], one for each kind of weight. The LM head has [1].
    biases: Tensor  # [weights]
    sinkhorn_iters: int  # Sinkhorn's normalisation of the matrix runs this many times.
    hc_epsilon: float  # This keeps weights and divisors above zero.
    epsilon: float  # Both RMS norms use this: the one before the projection, and the one of the sublayer's input.


class HyperConnectionOps(Ops):
    @abstractmethod
    def hc_pre(
        self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor | None, hc: HyperConnectionWeights, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run `hc_post` for the previous sublayer, if there is one. Return the next sublayer's input and mixes.

        The input is RMS-normed and has the activation type. The mixes are float32 [tokens, 1 + NUM_STREAMS,
        NUM_STREAMS], and hold the write weights and the mixing matrix. They are undefined for the LM head.
        """

    @abstractmethod
    def hc_post(self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor) -> None:
        """Mix the streams in place, and add the sum of a sublayer's one or two outputs, as `mixes` says.

        `streams` is float32 [tokens, NUM_STREAMS * hidden_size], and `mixes` comes from `hc_pre`.
        """
