"""Launches `src/attention.cu`."""

import torch
from torch import Tensor

from tandem.kernels import paged_cache
from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import Batch, Reach
from tandem.kernels.scratch import attention_splits

_PREFILL_WARPS = 4
_BLOCKS_A_PROCESSOR = 6
_NO_WINDOW = 1 << 30


def attend(launch: Launcher, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach) -> Tensor:
    key_heads, size, kind = cache.shape[2], paged_cache.head_size(cache), paged_cache.type_of(cache)
    rows, heads, sequences = len(queries), queries.shape[1] // size, len(batch.spans)
    group, keys = heads // key_heads, 64 if size <= 128 else 32
    query_warps, key_warps, splits = (
        (1, keys // 16, attention_splits(key_heads)) if batch.invariant else (_PREFILL_WARPS, 1, 1)
    )
    tiles = -(-batch.longest * group // (16 * query_warps))
    strands = min(splits, -(-_BLOCKS_A_PROCESSOR * launch.processors // (tiles * key_heads * sequences)))

    out = torch.empty_like(queries)
    parts = torch.empty(rows, heads, splits, size + 4, device=out.device) if batch.invariant else out
    stage = 2 * keys * (size + 8) * 2
    shared_bytes = stage + (2 * 2 * keys * kind.entry_bytes(size) if kind.quantised else stage)
    limited = bool(reach.window or reach.first)
    function = f"attend<{size}, {kind.bits}, {keys}, {query_warps}, {key_warps}, {splits}, {int(limited)}>"
    launch(
        Kernel("attention.cu", function, query_warps * key_warps, shared_bytes),
        (tiles * strands, key_heads, sequences),
        *(queries, cache, parts, batch.positions, batch.slots, batch.spans, batch.page_table),
        *(
            batch.page_table.shape[1],
            group,
            strands,
            float(scale),
            reach.window or _NO_WINDOW,
            int(reach.causal),
            reach.first,
        ),
    )
    if batch.invariant:
        join = Kernel("attention.cu", f"join_splits<{size}, {keys}, {splits}, 4>", 4, 4 * 512 * -(-size // 128))
        launch(join, (rows, heads, 1), parts, out, batch.positions, int(reach.causal))
    return out
