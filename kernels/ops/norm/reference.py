"""The RMS norms in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights


class ReferenceNorm(NormOps):
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        if delta is not None:
            residual += delta
        return rms_norm(residual, epsilon) * weight

    def post_norm_add(
        self, residual: Tensor, terms: Sequence[Tensor], closing: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        if closing.output_norms is None:
            (delta,) = terms
        else:
            delta = (rms_norm(torch.stack(list(terms)), epsilon) * closing.output_norms[:, None]).sum(0)
        residual += rms_norm(delta, epsilon) * closing.norm
        if closing.scale is not None:
            residual *= closing.scale
        return rms_norm(residual, epsilon) * weights[..., None, :]

    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        torch.mul(residual, scale, out=into)


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
