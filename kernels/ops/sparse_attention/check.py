"""Compares a backend's sparse attention and its indexer with the reference."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch, to_device
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.check import KernelError, make_batch, require_close, require_invariant
from tandem.kernels.ops.sparse_attention.interface import (
    BLOCK_TOKENS,
    PAGE_BLOCKS,
    ROTARY_ITEMS,
    Indexer,
    IndexerState,
    SparseAttentionOps,
)
from tandem.kernels.ops.sparse_attention.reference import ReferenceSparseAttention, block_scores

_REFERENCE = ReferenceSparseAttention()
_SPAN = 10


def check_indexer(kernels: SparseAttentionOps, heads: int = 4, size: int = 128, top_k: int = 21) -> None:
    """Run a sequence across the budget and a long one, through prefill with and without M-RoPE, and through drafts."""
    indexer = Indexer(heads, top_k, torch.randn(size), torch.randn(size), 0.7 ** torch.arange(size // 4), 1.1, 0.1)
    near, far = BLOCK_TOKENS * (top_k - 4), BLOCK_TOKENS * (3 * top_k + 40)
    page_table, device = _page_table(far + 60), kernels.device
    keys = torch.randn(page_table.numel(), PAGE_BLOCKS, size).half()
    state = IndexerState(keys, torch.zeros(2, BLOCK_TOKENS - 1 + _SPAN, size + ROTARY_ITEMS))
    our_state = IndexerState(*(each.to(device, copy=True) for each in vars(state).values()))

    def ours(projected: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        arguments = to_device(indexer, device), our_state, to_device(batch, device)
        queries = kernels.store_block_keys(projected.to(device), *arguments)
        return queries.cpu(), kernels.select_blocks(queries, *arguments).cpu()

    steps = [
        (False, [(1, far, 1), (0, near, 7)]),
        (False, [(0, near + 7, 6), (1, far + 1, 22)]),
        (True, [(1, far + 23, _SPAN), (0, near + 13, _SPAN)]),
        (True, [(1, far + 26, _SPAN), (0, near + 22, 1)]),
    ]
    for step, (invariant, spans) in enumerate(steps):
        batch, offsets = make_batch(spans, page_table, invariant), torch.tensor([0, -5], dtype=torch.int32)
        rotary = torch.randint(99, (len(batch.slots), 3), dtype=torch.int32) if step == 1 else None
        batch = replace(batch, rope_positions=rotary, rope_offsets=offsets if invariant else None)
        projected = torch.randn(len(batch.slots), (heads + 1) * size)
        queries, selected = ours(projected, batch)
        expected = _REFERENCE.store_block_keys(projected, indexer, state, batch)
        require_close("the indexer's query", queries[:-1], expected[:-1])
        written = batch.page_table[batch.slots[:-1], batch.positions[:-1] // PAGE_TOKENS]
        require_close("a block's key", our_state.keys.cpu()[written], state.keys[written])
        _check_selection(selected, queries, our_state.keys.cpu(), batch)
    batch = replace(make_batch([(1, far + 35, 1)], page_table, True), rope_offsets=offsets)
    require_invariant("the selection of blocks", ours(projected[[_SPAN - 1] * 2], batch)[1][0], selected[_SPAN - 1])


def check_sparse_attention(
    kernels: SparseAttentionOps, size: int = 128, cache_type: str = "f16", top_k: int = 21, group: int = 12
) -> None:
    """Attend at a sequence's start, across the budget, and far beyond it."""
    kv_heads, near, far = 2, BLOCK_TOKENS * top_k + 2, BLOCK_TOKENS * (2 * top_k + 40) + 2
    page_table, device = _page_table(far + 3), kernels.device
    cache = kv_cache.CACHE_TYPES[cache_type].zeros(page_table.numel(), kv_heads, size, _REFERENCE.device)
    places = torch.arange(page_table.numel() * PAGE_TOKENS)
    kv_cache.write(cache, places // PAGE_TOKENS, places % PAGE_TOKENS, torch.randn(len(places), 2, kv_heads, size))

    def ours(rows: list[int] | slice, batch: Batch) -> Tensor:
        inputs = q[rows].to(device), cache.to(device), selected[rows].to(device)
        return kernels.sparse_attention(*inputs, to_device(batch, device), 2 * size**-0.5)

    for invariant in (False, True):
        batch = make_batch([(1, far, 3), (0, 0, 2), (0, near, 3)], page_table, invariant)
        q = torch.randn(len(batch.slots), kv_heads * group * size).to(kernels.activation_dtype)
        blocks = ((batch.positions + 1) // BLOCK_TOKENS).clamp(min=top_k).tolist()
        selected = torch.stack([torch.randperm(each, dtype=torch.int32)[:top_k].sort().values for each in blocks])
        attended = ours(slice(None), batch)
        expected = _REFERENCE.sparse_attention(q.float(), cache, selected, batch, 2 * size**-0.5)
        for row in range(len(q) - 1):
            require_close("sparse attention", attended[row], expected[row])
    require_invariant("sparse attention", ours([2, 2], make_batch([(1, far + 2, 1)], page_table, True))[0], attended[2])


def _page_table(length: int) -> Tensor:
    return torch.randperm(2 * (length // PAGE_TOKENS + 1), dtype=torch.int32).view(2, -1)


def _check_selection(selected: Tensor, queries: Tensor, keys: Tensor, batch: Batch) -> None:
    """Rounding may swap two blocks whose scores are all but equal."""
    for row, blocks in enumerate(((batch.positions + 1) // BLOCK_TOKENS).tolist()):
        if blocks > selected.shape[1]:
            scores = block_scores(queries[row], keys, batch.page_table[batch.slots[row]], blocks)
            taken = torch.isin(torch.arange(blocks), selected[row])
            in_order = taken.nonzero()[:, 0].tolist() == selected[row].tolist()
            if not (in_order and scores[taken].min() >= scores[~taken].max() * (1 - 1e-4)):
                raise KernelError("the indexer selects other blocks than the reference")
