"""The interface of the gated residual: several streams, which a sublayer reads through a gate for every element.

The normed streams pass through a `down` matrix, whose result is called `projected`. Its first columns are the gates'
bottleneck. A sublayer's has one more column for each stream, the logit of the weight with which the output joins that
stream. Both are divided by the number of streams before they are used.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tandem.kernels.ops.matmul.interface import MatmulOps

MAX_GATE_RANK = 512  # A warp's registers hold 16 rows of `up`.


@dataclass(frozen=True)
class GatedConnectionWeights:
    """The matrices through which one sublayer, or the LM head, reads the streams."""

    down: Any
    up: Any
    rank: int


class GatedResidualOps(MatmulOps[Any]):
    """`streams` is float32 [tokens, NUM_STREAMS * hidden_size], and the hidden size is a multiple of 16."""

    @abstractmethod
    def add_and_norm_streams(
        self, streams: Tensor, output: Tensor | None, projected: Tensor | None, norm: Tensor | None, epsilon: float
    ) -> Tensor:
        """Add any `output` to each stream in place, times twice the sigmoid of its logit in `projected`.

        Return each stream's RMS norm in the activation type, or the streams themselves if there is no `norm`. `norm`
        has a weight for every element of the streams.
        """

    @abstractmethod
    def mix_streams(self, normed: Tensor, projected: Tensor, up: Any, rank: int) -> Tensor:
        """Return the mean over the streams of normed * sigmoid(up @ silu(bottleneck)), in the activation type.

        `up` is a one-part matrix with `rank` columns. A token's bits never depend on the other tokens.
        """
