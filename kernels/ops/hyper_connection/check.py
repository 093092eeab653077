"""Compares a backend's hyper-connections with the reference."""

import torch
from torch import Tensor

from tandem.kernels.batch import to_device
from tandem.kernels.ops.check import require_close, require_invariant
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.ops.hyper_connection.reference import ReferenceHyperConnection

_REFERENCE = ReferenceHyperConnection()


def check_hyper_connection(kernels: HyperConnectionOps, hidden_size: int = 1120) -> None:
    """Run two sublayers and the LM head as a model does, and then the `hc_post` that ends a pipeline stage."""
    tokens, width = 11, NUM_STREAMS * hidden_size
    start, outputs = torch.randn(tokens, width), torch.randn(2, tokens, hidden_size)
    norm = torch.rand(hidden_size) + 0.5

    def random_layer(weights: int, scales: int) -> HyperConnectionWeights:
        tensors = torch.randn(weights, width) * hidden_size**-0.5, torch.rand(scales) + 0.5, torch.randn(weights)
        return HyperConnectionWeights(*tensors, sinkhorn_iters=3, hc_epsilon=0.01, epsilon=0.1)

    layers = random_layer(24, 3), random_layer(24, 3), random_layer(4, 1)

    def run(on: HyperConnectionOps, part: slice) -> list[Tensor]:
        streams, added = start[part].to(on.device, copy=True), [each[part].to(on.device) for each in outputs]
        mixes, results = None, []
        for count, each in enumerate(layers):
            x, mixes = on.hc_pre(streams, added[:count], mixes, to_device(each, on.device), norm.to(on.device))
            results += [x, mixes] if count < 2 else [x]
        on.hc_post(streams, added[:1], results[1])
        return [*results, streams]

    results = run(kernels, slice(tokens)), run(kernels, slice(9, 10)), run(_REFERENCE, slice(tokens))
    for ours, alone, expected in zip(*results, strict=True):
        require_close("a hyper-connection", ours, expected)
        require_invariant("a hyper-connection", alone, ours[9:10])
