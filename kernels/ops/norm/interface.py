"""The interface of the RMS norms, which are fused with the residual's update."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops


@dataclass(frozen=True)
class PostNormWeights:
    """The weights of a post-norm, which sets residual = scale * (residual + norm(the sum of a sublayer's outputs)).

    A sublayer has one or two outputs. Tensors are float32.
    """

    norm: Tensor  # [hidden_size]
    output_norms: Tensor | None = None  # [2, hidden_size]. Two outputs are each normed before they are summed.
    scale: Tensor | None = None  # [1]


class NormOps(Ops):
    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, bias: Tensor | None = None
    ) -> Tensor:
        """Add `delta` and `bias` to `residual` in place, and return the sum's RMS norm in the activation type."""

    @abstractmethod
    def post_norm_add(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        """Add the post-normed `outputs` to `residual` in place, and return one or several RMS norms of the sum.

        If `weights` is [hidden_size], the result is [tokens, hidden_size]. If it is [norms, hidden_size], the result is
        [norms, tokens, hidden_size].
        """

    @abstractmethod
    def post_norm_add_scaled(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, scale: float, epsilon: float
    ) -> Tensor:
        """Add as `post_norm_add` does, and return scale * residual in the activation type, instead of a norm."""

    @abstractmethod
    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """Write scale * residual to `into`, which has the activation type and may have strided rows."""
