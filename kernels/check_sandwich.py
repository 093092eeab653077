"""Compares the operations that only Gemma's layers use with the reference, as `check.py` does the others."""

from typing import Any

import torch

from tandem.kernels.check import _REFERENCE, _batch, _close, _random_blocks
from tandem.kernels.interface import Activation, Closing, Heads, Kernels, Values, moved
from tandem.kernels.paged_cache import CACHE_TYPES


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


def check_queries_alone(kernels: Kernels[Any], size: int, cache_type: str, values: Values) -> None:
    heads = Heads(3, 0, size, 0.7 ** torch.arange(size // 2), False, query_norm=torch.randn(size), values=values)
    batch, projected = _batch([(0, 41, 2)], torch.zeros(1, 1, dtype=torch.int32), True), torch.randn(3, heads.width)
    cache, device = CACHE_TYPES[cache_type].zeros(1, 0, size, kernels.device), kernels.device
    ours = kernels.rotate_and_store(projected.to(device), moved(heads, device), cache, moved(batch, device))
    _close("turning queries alone", ours[:2], _REFERENCE.rotate_and_store(projected, heads, cache, batch)[:2])
