"""Hyper-connections in plain torch. The CPU backend runs this too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.ops.norm.reference import rms_norm


class ReferenceHyperConnection(HyperConnectionOps):
    def hc_pre(
        self,
        streams: Tensor,
        terms: Sequence[Tensor],
        shares: Tensor | None,
        mixing: HyperConnectionWeights,
        norm: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if shares is not None:
            self.hc_post(streams, terms, shares)
        return _read(streams, mixing, norm)

    def hc_post(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        each = streams.unflatten(1, (NUM_STREAMS, -1))
        sources = sum(terms[1:], terms[0]), *each.unbind(1)
        each.copy_(_total([shares[:, i, :, None] * source[:, None] for i, source in enumerate(sources)]))


def _read(streams: Tensor, mixing: HyperConnectionWeights, norm: Tensor) -> tuple[Tensor, Tensor]:
    """A row at a time, since torch picks its order of sums, and its exponential, by shape."""
    x, shares = streams.new_empty(len(streams), len(norm)), streams.new_ones(len(streams), 1 + NUM_STREAMS, NUM_STREAMS)
    scales = mixing.scales[(torch.arange(len(mixing.biases)) // NUM_STREAMS).clamp(max=2)]
    for row, flat in enumerate(streams):
        logits = (mixing.projection @ rms_norm(flat, mixing.epsilon) * scales + mixing.biases).view(-1, NUM_STREAMS)
        weights = logits[0].sigmoid() + mixing.floor
        x[row] = rms_norm((weights[:, None] * flat.view(NUM_STREAMS, -1)).sum(0), mixing.epsilon) * norm
        if len(logits) > 1:
            shares[row, 0], shares[row, 1:] = 2 * logits[1].sigmoid(), logits[2:].softmax(1) + mixing.floor
    matrices = shares[:, 1:]
    for turn in range(2 * mixing.rounds - 1):  # Columns come first and last.
        matrices /= _total(matrices.split(1, 1 + turn % 2)) + mixing.floor
    return x, shares


def _total(terms: Sequence[Tensor]) -> Tensor:
    """In one order, at every shape."""
    return sum(terms[1:], terms[0])
