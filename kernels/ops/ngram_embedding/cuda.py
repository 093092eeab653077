"""Launches `csrc/ngram_embedding.cu`."""

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.ngram_embedding.interface import NgramEmbeddingOps, NgramGate, NgramHash, NgramState
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Kernel, Launcher

_FILE, _WARPS = "ngram_embedding.cu", 8  # This is WARPS in that file.


class CudaNgramEmbedding(NgramEmbeddingOps):
    launch: Launcher

    def ngram_lookup(self, table: QuantTensor, ngrams: NgramHash, state: NgramState, batch: Batch) -> Tensor:
        tokens, heads, staged = len(batch.positions), len(ngrams.sizes), (table.data.shape[1] + 30) // 16 * 16
        out = state.values.new_empty(tokens, heads * table.columns, dtype=torch.float16)
        function = f"ngram_lookup<stored::{table.format.name}, {table.columns}, {len(ngrams.multipliers)}>"
        self.launch(
            Kernel(_FILE, function, _WARPS, _WARPS * staged),
            (tokens, -(-heads // _WARPS), 1),
            *(table.data, out, ngrams.multipliers, ngrams.offsets, ngrams.sizes, batch.tokens, state.tokens),
            *(*_places(state, batch), heads, ngrams.eos, float(table.scale)),
        )
        return out

    def ngram_gate(
        self, streams: Tensor, projected: Tensor, gate: NgramGate, state: NgramState, batch: Batch
    ) -> Tensor:
        tokens, hidden_size, places = len(streams), state.values.shape[2], _places(state, batch)
        out, (gates, scales) = torch.empty_like(streams), streams.new_empty(2, tokens, NUM_STREAMS)
        self.launch(
            Kernel(_FILE, f"ngram_scores<{hidden_size}>", _WARPS, 4 * 4 * _WARPS),
            (tokens, NUM_STREAMS, 1),
            *(streams, projected, gate.key_norm, gate.query_norm, gates, scales, float(gate.epsilon)),
        )
        self.launch(
            Kernel(_FILE, f"ngram_convolve<{hidden_size}, {len(gate.conv_weight)}>", _WARPS),
            (tokens, -(-hidden_size // (32 * _WARPS)), 1),
            *(projected, gates, scales, gate.conv_norm, gate.conv_weight, out, state.values, state.scales),
            *(*places, gate.dilation),
        )
        # A long span overwrites what its first tokens read, so the rings are written last.
        keep = Kernel(_FILE, f"ngram_keep<{hidden_size}>", _WARPS)
        self.launch(keep, (tokens, 1, 1), batch.tokens, projected, scales, *vars(state).values(), *places)
        return out


def _places(state: NgramState, batch: Batch) -> tuple[Tensor | int, ...]:
    return batch.positions, batch.slots, batch.spans, len(batch.spans), state.tokens.shape[1]
