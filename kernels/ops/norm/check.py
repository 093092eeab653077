"""Compares a backend's RMS norms with the reference."""

import torch

from tandem.kernels.batch import to_device
from tandem.kernels.ops.check import require_close
from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights
from tandem.kernels.ops.norm.reference import ReferenceNorm

_REFERENCE = ReferenceNorm()


def check_norm(kernels: NormOps, hidden_size: int = 1120) -> None:
    residual, delta, weight = torch.randn(3, hidden_size), torch.randn(3, hidden_size), torch.randn(hidden_size)
    ours = residual.to(kernels.device, copy=True)
    normed = kernels.add_rms_norm(ours, delta.to(kernels.device), weight.to(kernels.device), 0.1)
    require_close("the norm", normed, _REFERENCE.add_rms_norm(residual, delta, weight, 0.1))
    require_close("the residual", ours, residual)
    copies = ours.new_zeros(3, 2, hidden_size, dtype=kernels.activation_dtype)
    kernels.copy_scaled(ours, 0.25, copies[:, 1])
    require_close("the scaled copy", copies, torch.stack([0 * residual, residual / 4], 1))


def check_post_norm(kernels: NormOps, hidden_size: int = 1120) -> None:
    """Run the post-norm of a dense layer, and both post-norms of an MoE layer."""
    for count, stack, scaled in ((1, (), True), (1, (3,), False), (2, (), True)):
        residual, weights = torch.randn(3, hidden_size), torch.randn(*stack, hidden_size)
        outputs = [size * torch.randn(3, hidden_size) for size in (5, 0.4)[:count]]
        norm, output_norms = torch.randn(hidden_size), torch.randn(2, hidden_size) if count == 2 else None
        post_norm = PostNormWeights(norm, output_norms, torch.tensor([0.7]) if scaled else None)
        ours, our_weights, *our_outputs = (each.to(kernels.device, copy=True) for each in (residual, weights, *outputs))
        normed = kernels.post_norm_add(ours, our_outputs, to_device(post_norm, kernels.device), our_weights, 0.1)
        expected = _REFERENCE.post_norm_add(residual, outputs, post_norm, weights, 0.1)
        require_close("the norm after a post-norm", normed, expected)
        require_close("the residual after a post-norm", ours, residual)


def check_biased_norm(kernels: NormOps, hidden_size: int = 1120) -> None:
    (residual, delta), (weight, bias) = torch.randn(2, 3, hidden_size), torch.randn(2, hidden_size)
    ours, *others, our_bias = (each.to(kernels.device, copy=True) for each in (residual, delta, weight, bias))
    normed = kernels.add_rms_norm(ours, others[0], others[1], 0.1, our_bias)
    require_close("the norm after a bias", normed, _REFERENCE.add_rms_norm(residual, delta, weight, 0.1, bias))
    require_close("the residual after a bias", ours, residual)


def check_unnormed_input(kernels: NormOps, hidden_size: int = 1120) -> None:
    (residual, output), post_norm = 3 * torch.randn(2, 3, hidden_size), PostNormWeights(torch.randn(hidden_size))
    ours, our_output = (each.to(kernels.device, copy=True) for each in (residual, output))
    scaled = kernels.post_norm_add_scaled(ours, [our_output], to_device(post_norm, kernels.device), 0.25, 0.1)
    expected = _REFERENCE.post_norm_add_scaled(residual, [output], post_norm, 0.25, 0.1)
    require_close("the scaled copy after a post-norm", scaled, expected)
    require_close("the residual beside its scaled copy", ours, residual)
