"""The interface of the RMS norms, which are fused with the residual's update."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops


@dataclass(frozen=True)
class PostNormWeights:
    """How a branch's one or two terms join the residual: residual = scale * (residual + norm(their sum)).

    Tensors are float32.
    """

    norm: Tensor  # [width]
    output_norms: Tensor | None = None  # [2, width]: two terms are each normed before they are added
    scale: Tensor | None = None  # [1]


class NormOps(Ops):
    @abstractmethod
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add `delta` to `residual` in place, and return the sum's RMS norm in the activation type."""

    @abstractmethod
    def post_norm_add(
        self, residual: Tensor, terms: Sequence[Tensor], closing: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        """As `add_rms_norm`, for terms that are normed on their way in, and for one norm or a stack of them.

        `weights` is [width] or [norms, width], and the result [rows, width] or [norms, rows, width].
        """

    @abstractmethod
    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """Write scale * residual to `into`, which has the activation type and may have strided rows."""
