"""Compares the operations that only Gemma's layers use with the reference, as `check.py` does the others."""

from typing import Any

import torch

from tandem.kernels.check import _REFERENCE, _close, _random_blocks
from tandem.kernels.interface import Activation, Closing, Kernels, moved


def check_closing(kernels: Kernels[Any], width: int = 1120) -> None:
    """A dense layer's, and both of a layer with experts."""
    for count, stack, scaled in ((1, (), True), (1, (3,), False), (2, (), True)):
        residual, weights = torch.randn(3, width), torch.randn(*stack, width)
        terms = [size * torch.randn(3, width) for size in (5, 0.4)[:count]]
        closing = Closing(
            torch.randn(width), torch.randn(2, width) if count == 2 else None, torch.tensor([0.7]) if scaled else None
        )
        ours, our_weights, *our_terms = (each.to(kernels.device, copy=True) for each in (residual, weights, *terms))
        normed = kernels.close_and_norm(ours, our_terms, moved(closing, kernels.device), our_weights, 0.1)
        _close("the norm after a branch", normed, _REFERENCE.close_and_norm(residual, terms, closing, weights, 0.1))
        _close("the residual after a branch", ours, residual)


def check_activation(kernels: Kernels[Any], types: tuple[str, str], activation: Activation) -> None:
    """`types` are the gate's and up's."""
    gate, up = (_random_blocks(name, 24, 512) for name in types)
    x = (torch.randn(65, 512) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    both, what = kernels.gated_matrix(gate, up, activation), f"the activation of a {'/'.join(types)} product"
    expected = _REFERENCE.gated_linear(x.float(), _REFERENCE.gated_matrix(gate, up, activation), False)
    _close(what, kernels.gated_linear(x[:11].to(kernels.device), both, True), expected[:11])
    _close(f"{what} in prefill", kernels.gated_linear(x.to(kernels.device), both, False), expected)
