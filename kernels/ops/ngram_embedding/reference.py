"""The n-gram embedding in plain torch, one token at a time. The CPU backend runs this too."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from tandem.kernels.batch import Batch
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.ngram_embedding.interface import NgramEmbeddingOps, NgramGate, NgramHash, NgramState
from tandem.kernels.ops.norm.reference import rms_norm
from tandem.kernels.quant.tensor import QuantTensor


class ReferenceNgramEmbedding(NgramEmbeddingOps):
    def ngram_lookup(self, table: QuantTensor, ngrams: NgramHash, state: NgramState, batch: Batch) -> Tensor:
        assert batch.tokens is not None
        multipliers, ring = ngrams.multipliers.tolist(), state.tokens.shape[1]
        hashes = torch.zeros(len(batch.tokens), len(multipliers) - 1, dtype=torch.int64)
        for row, slot, position, before in _real_tokens(batch):
            total, ended = int(batch.tokens[row]) * multipliers[0], False
            for back in range(1, len(multipliers)):
                held = batch.tokens[row - back] if back <= before else state.tokens[slot, (position - back) % ring]
                ended = ended or back > position or int(held) == ngrams.eos
                total ^= (ngrams.eos if ended else int(held)) * multipliers[back]
                hashes[row, back - 1] = total
        rows = ngrams.offsets + hashes.repeat_interleave(len(ngrams.sizes) // hashes.shape[1], 1) % ngrams.sizes
        return QuantTensor(table.format, table.data[rows.flatten()], table.scale).dequantise().view(len(rows), -1)

    def ngram_gate(
        self, streams: Tensor, projected: Tensor, gate: NgramGate, state: NgramState, batch: Batch
    ) -> Tensor:
        assert batch.tokens is not None
        out, ring, hidden_size = torch.zeros_like(streams), state.tokens.shape[1], state.values.shape[2]

        def normed(x: Tensor, weight: Tensor) -> Tensor:
            return rms_norm(x.view(NUM_STREAMS, -1), gate.epsilon) * weight.view(NUM_STREAMS, -1)

        for row, slot, position, _ in _real_tokens(batch):
            keys, value = projected[row].split(NUM_STREAMS * hidden_size)
            scores = (normed(keys, gate.key_norm) * normed(streams[row], gate.query_norm)).sum(1) * hidden_size**-0.5
            gated = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
            state.tokens[slot, position % ring], state.values[slot, position % ring] = batch.tokens[row], value
            state.scales[slot, position % ring] = (
                gated * (gated.square() * value.square().mean() + gate.epsilon) ** -0.5
            )
            total = torch.zeros_like(keys)
            for earlier, weight in zip(range(position, -1, -gate.dilation), gate.conv_weight.flip(0), strict=False):
                total += weight * state.scales[slot, earlier % ring].outer(state.values[slot, earlier % ring]).flatten()
            out[row] = gated.outer(value).flatten() + silu(total * gate.conv_norm)
        return out


def _real_tokens(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """Yield each token's row, slot and position, and how many tokens precede it in its span."""
    for first, count in batch.spans.tolist():
        for before in range(count):
            yield first + before, int(batch.slots[first]), int(batch.positions[first]) + before, before
