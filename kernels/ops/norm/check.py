"""Compares a backend's RMS norms with the reference."""

import torch

from tandem.kernels.batch import to_device
from tandem.kernels.ops.check import require_close
from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights
from tandem.kernels.ops.norm.reference import ReferenceNorm

_REFERENCE = ReferenceNorm()


def check_norm(kernels: NormOps, width: int = 1120) -> None:
    residual, delta, weight = torch.randn(3, width), torch.randn(3, width), torch.randn(width)
    ours = residual.to(kernels.device, copy=True)
    normed = kernels.add_rms_norm(ours, delta.to(kernels.device), weight.to(kernels.device), 0.1)
    require_close("the norm", normed, _REFERENCE.add_rms_norm(residual, delta, weight, 0.1))
    require_close("the residual", ours, residual)
    taps = ours.new_zeros(3, 2, width, dtype=kernels.activation_dtype)
    kernels.copy_scaled(ours, 0.25, taps[:, 1])
    require_close("a tap", taps, torch.stack([0 * residual, residual / 4], 1))


def check_post_norm(kernels: NormOps, width: int = 1120) -> None:
    """A dense layer's, and both of a layer with experts."""
    for count, stack, scaled in ((1, (), True), (1, (3,), False), (2, (), True)):
        residual, weights = torch.randn(3, width), torch.randn(*stack, width)
        terms = [size * torch.randn(3, width) for size in (5, 0.4)[:count]]
        closing = PostNormWeights(
            torch.randn(width), torch.randn(2, width) if count == 2 else None, torch.tensor([0.7]) if scaled else None
        )
        ours, our_weights, *our_terms = (each.to(kernels.device, copy=True) for each in (residual, weights, *terms))
        normed = kernels.post_norm_add(ours, our_terms, to_device(closing, kernels.device), our_weights, 0.1)
        require_close(
            "the norm after a branch", normed, _REFERENCE.post_norm_add(residual, terms, closing, weights, 0.1)
        )
        require_close("the residual after a branch", ours, residual)
