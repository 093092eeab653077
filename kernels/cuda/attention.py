"""Launches `src/attention.cu`."""

import torch
from torch import Tensor

from tandem.kernels import paged_cache
from tandem.kernels.cuda import attention_hopper
from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import Batch, Reach
from tandem.kernels.scratch import attention_splits

_PREFILL_WARPS = 4
_BLOCKS_A_PROCESSOR = 6
_NO_WINDOW = 1 << 30
_WARP_DIMENSIONS = 256  # the most dimensions whose queries and sums fit one warp's registers


def attend(launch: Launcher, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach) -> Tensor:
    key_heads, size, kind = cache.shape[2], paged_cache.head_size(cache), paged_cache.type_of(cache)
    if launch.is_hopper and not batch.invariant and size in attention_hopper.TILES:
        return attention_hopper.attend(launch, queries, cache, batch, scale, reach)
    rows, heads, sequences = len(queries), queries.shape[1] // size, len(batch.spans)
    group, keys = heads // key_heads, 64 if size <= 128 else 32 if size <= _WARP_DIMENSIONS else 16
    query_warps, key_warps, splits = (
        (1, keys // 16, attention_splits(key_heads)) if batch.invariant else (_PREFILL_WARPS, 1, 1)
    )
    depth_warps = 1 if size <= _WARP_DIMENSIONS else 4 if batch.invariant else 2
    warps = query_warps * key_warps * depth_warps
    tiles = -(-batch.longest * group // (16 * query_warps))
    strands = min(splits, -(-_BLOCKS_A_PROCESSOR * launch.processors // (tiles * key_heads * sequences)))

    out = torch.empty_like(queries)
    parts = torch.empty(rows, heads, splits, size + 4, device=out.device) if batch.invariant else out
    stage = 2 * keys * (size + 8) * 2
    shared_bytes = stage + (2 * 2 * keys * kind.entry_bytes(size) if kind.quantised else stage)
    shared_bytes += (depth_warps > 1) * warps * 4 * 16 * keys  # each warp's part of the scores
    limited = bool(reach.window or reach.first)
    shape = size, kind.bits, keys, query_warps, key_warps, splits, int(limited), depth_warps
    launch(
        Kernel("attention.cu", f"attend<{', '.join(map(str, shape))}>", warps, shared_bytes),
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
