"""Compares a backend's hyper-connections with the reference."""

import torch
from torch import Tensor

from tandem.kernels.batch import to_device
from tandem.kernels.ops.check import require_close, require_invariant
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.ops.hyper_connection.reference import ReferenceHyperConnection

_REFERENCE = ReferenceHyperConnection()


def check_hyper_connection(kernels: HyperConnectionOps, width: int = 1120) -> None:
    """Two branches and the head, as a model runs them; and then what ends a tier."""
    rows = 11
    start, terms, norm = torch.randn(rows, NUM_STREAMS * width), torch.randn(2, rows, width), torch.rand(width) + 0.5

    def mixing(weights: int, scales: int) -> HyperConnectionWeights:
        projection = torch.randn(weights, NUM_STREAMS * width) * width**-0.5
        return HyperConnectionWeights(
            projection, torch.rand(scales) + 0.5, torch.randn(weights), rounds=3, floor=0.01, epsilon=0.1
        )

    mixings = mixing(24, 3), mixing(24, 3), mixing(4, 1)

    def run(on: HyperConnectionOps, part: slice) -> list[Tensor]:
        streams, added, results = start[part].to(on.device, copy=True), [each[part].to(on.device) for each in terms], []
        shares = None
        for count, each in enumerate(mixings):
            x, shares = on.hc_pre(streams, added[:count], shares, to_device(each, on.device), norm.to(on.device))
            results += [x, shares] if count < 2 else [x]
        on.hc_post(streams, added[:1], results[1])
        return [*results, streams]

    for ours, alone, expected in zip(
        run(kernels, slice(rows)), run(kernels, slice(9, 10)), run(_REFERENCE, slice(rows)), strict=True
    ):
        require_close("a hyper-connection", ours, expected)
        require_invariant("a hyper-connection", alone, ours[9:10])
