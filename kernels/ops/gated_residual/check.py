"""Compares a backend's gated residual with the reference."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.ops.check import require_close, require_invariant
from tandem.kernels.ops.gated_residual.interface import GatedResidualOps
from tandem.kernels.ops.gated_residual.reference import ReferenceGatedResidual
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.matmul.check import random_weight
from tandem.kernels.ops.matmul.reference import ReferenceMatmul


class _Reference(ReferenceGatedResidual, ReferenceMatmul):
    pass


def check_gated_residual(kernels: GatedResidualOps, hidden_size: int = 1120, rank: int = 96, name: str = "F16") -> None:
    """Run the first sublayer's connection, a later one's, and the add that ends a tier. `name` is the type of `up`."""
    tokens, width = 75, NUM_STREAMS * hidden_size
    start, output, norm = torch.randn(tokens, width), torch.randn(tokens, hidden_size), torch.rand(width) + 0.5
    up, projected = random_weight(name, width, rank), 4 * torch.randn(tokens, rank + NUM_STREAMS)
    projected[:, :rank] *= 4 / up.dequantise().norm(dim=1).mean()  # Few gates are then near 0 or 1.

    def run(on: GatedResidualOps, weight: Any, part: slice) -> list[Tensor]:
        streams, added, logits = (each[part].to(on.device, copy=True) for each in (start, output, projected))
        first = on.add_and_norm_streams(streams, None, None, norm.to(on.device), 0.1)
        later = on.add_and_norm_streams(streams, added, logits, norm.to(on.device), 0.1)
        mixed = on.mix_streams(later, logits, weight, rank)
        return [first, later, mixed, on.add_and_norm_streams(streams, added, logits, None, 0.1)]

    weight = kernels.matrix([up])
    results = (
        run(kernels, weight, slice(tokens)),
        run(kernels, weight, slice(63, 74)),
        run(_Reference(), (up,), slice(tokens)),
    )
    for ours, few, expected in zip(*results, strict=True):
        require_close("the gated residual", ours, expected)
        require_invariant("the gated residual", few, ours[63:74])
