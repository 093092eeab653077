"""The RMS norms in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights


class ReferenceNorm(NormOps):
    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, bias: Tensor | None = None
    ) -> Tensor:
        if delta is not None:
            residual += delta
        if bias is not None:
            residual += bias
        return rms_norm(residual, epsilon) * weight

    def post_norm_add(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        if post_norm.output_norms is None:
            (delta,) = outputs
        else:
            delta = (rms_norm(torch.stack(list(outputs)), epsilon) * post_norm.output_norms[:, None]).sum(0)
        residual += rms_norm(delta, epsilon) * post_norm.norm
        if post_norm.scale is not None:
            residual *= post_norm.scale
        return rms_norm(residual, epsilon) * weights[..., None, :]

    def post_norm_add_scaled(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, scale: float, epsilon: float
    ) -> Tensor:
        self.post_norm_add(residual, outputs, post_norm, post_norm.norm, epsilon)
        return scale * residual

    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        torch.mul(residual, scale, out=into)


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
