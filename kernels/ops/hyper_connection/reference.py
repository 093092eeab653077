"""Hyper-connections in plain torch. The CPU backend runs this too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.ops.norm.reference import rms_norm


class ReferenceHyperConnection(HyperConnectionOps):
    def hc_pre(
        self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor | None, hc: HyperConnectionWeights, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        if mixes is not None:
            self.hc_post(streams, outputs, mixes)
        x = streams.new_empty(len(streams), len(norm))
        mixes = streams.new_ones(len(streams), 1 + NUM_STREAMS, NUM_STREAMS)
        scales = hc.scales[(torch.arange(len(hc.biases)) // NUM_STREAMS).clamp(max=2)]
        # The loop takes one token at a time, because torch's summation order and exponential depend on the shape.
        for row, flat in enumerate(streams):
            logits = (hc.projection @ rms_norm(flat, hc.epsilon) * scales + hc.biases).view(-1, NUM_STREAMS)
            weights = logits[0].sigmoid() + hc.hc_epsilon
            x[row] = rms_norm((weights[:, None] * flat.view(NUM_STREAMS, -1)).sum(0), hc.epsilon) * norm
            if len(logits) > 1:
                mixes[row, 0], mixes[row, 1:] = 2 * logits[1].sigmoid(), logits[2:].softmax(1) + hc.hc_epsilon
        matrices = mixes[:, 1:]
        for step in range(2 * hc.sinkhorn_iters - 1):  # The columns are normalised first and last.
            matrices /= _total(matrices.split(1, 1 + step % 2)) + hc.hc_epsilon
        return x, mixes

    def hc_post(self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor) -> None:
        each = streams.unflatten(1, (NUM_STREAMS, -1))
        sources = sum(outputs[1:], outputs[0]), *each.unbind(1)
        each.copy_(_total([mixes[:, i, :, None] * source[:, None] for i, source in enumerate(sources)]))


def _total(terms: Sequence[Tensor]) -> Tensor:
    """Add the terms in the same order at every shape."""
    return sum(terms[1:], terms[0])
