"""Compares a backend's n-gram embedding with the reference."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch, to_device
from tandem.kernels.ops.check import make_batch, require_close, require_invariant
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.matmul.check import random_weight
from tandem.kernels.ops.ngram_embedding.interface import NgramEmbeddingOps, NgramGate, NgramHash, NgramState
from tandem.kernels.ops.ngram_embedding.reference import ReferenceNgramEmbedding

_REFERENCE = ReferenceNgramEmbedding()
_SPAN = 5


def check_ngram_embedding(
    kernels: NgramEmbeddingOps,
    name: str = "F16",
    size: int = 160,
    hidden_size: int = 288,
    longest: int = 3,
    taps: int = 4,
) -> None:
    """Run two slots through prefill, drafts that are partly accepted, and a new sequence."""
    heads, width, ring = 5 * (longest - 1), NUM_STREAMS * hidden_size, (taps - 1) * longest + longest + _SPAN
    sizes = torch.randint(20, 40, (heads,))
    table = random_weight(name, int(sizes.sum()), size)
    ngrams = NgramHash(torch.randint(2**60, (longest,)), sizes.cumsum(0) - sizes, sizes, eos=2)
    key_norm, query_norm, conv_norm = torch.rand(3, width) + 0.5
    gate = NgramGate(key_norm, query_norm, conv_norm, torch.randn(taps, width), dilation=longest, epsilon=0.1)
    tokens, *rings = map(torch.randn, NgramState.shapes(2, ring, hidden_size))
    state, no_pages = NgramState(tokens.int(), *rings), torch.zeros(2, 0, dtype=torch.int32)
    our_state = NgramState(*(each.to(kernels.device, copy=True) for each in vars(state).values()))

    def run(on: NgramEmbeddingOps, state: NgramState, batch: Batch, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        batch, (streams, projected) = to_device(batch, on.device), (each.to(on.device) for each in inputs)
        rows = on.ngram_lookup(to_device(table, on.device), to_device(ngrams, on.device), state, batch)
        return rows[:-1], on.ngram_gate(streams, projected, to_device(gate, on.device), state, batch)[:-1]

    prompt = 2 * ring + 1
    steps = [
        (False, [(1, 0, prompt), (0, 0, 1)]),
        (False, [(0, 1, 2), (1, prompt, ring + 2)]),
        (True, [(1, prompt + ring + 2, _SPAN), (0, 3, _SPAN)]),
        (False, [(0, 0, 2)]),
        (True, [(1, prompt + ring + 4, _SPAN), (0, 2, 2)]),
    ]
    for invariant, spans in steps:
        batch = make_batch(spans, no_pages, invariant)
        ids = torch.randint(7, (count := len(batch.slots),), dtype=torch.int32)
        batch, inputs = replace(batch, tokens=ids), (torch.randn(count, width), torch.randn(count, width + hidden_size))
        rows, added = run(kernels, our_state, batch, *inputs)
        expected = run(_REFERENCE, state, batch, *inputs)
        require_close("the n-gram table's rows", rows, expected[0])
        require_close("the n-gram embedding", added, expected[1])
    twice = [_SPAN - 1] * 2  # This token now finds the earlier ones in the rings.
    batch = replace(make_batch([(1, prompt + ring + 3 + _SPAN, 1)], no_pages, True), tokens=ids[twice])
    for alone, batched in zip(run(kernels, our_state, batch, *(x[twice] for x in inputs)), (rows, added), strict=True):
        require_invariant("the n-gram embedding", alone[0], batched[_SPAN - 1])
