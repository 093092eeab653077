"""Launches `csrc/attention_hopper.cu`, the prefill attention for Hopper."""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.kernels.ops.attention.launch_arguments import mask_arguments, optional_inputs
from tandem.kernels.runtime.launch import Kernel, Launcher

_ROWS, _MAX_SPLITS = 128, 16


class Tile(NamedTuple):
    outputs: int  # A block computes this many of a head's dimensions.
    keys: int  # It takes this many keys at a step.
    held: int  # It keeps this many slabs of 64 query dimensions in registers.
    stages: int


# The tile for each head size, from timings on an H100.
TILES = {64: Tile(64, 128, 1, 4), 128: Tile(128, 128, 2, 3), 256: Tile(256, 64, 1, 2), 512: Tile(256, 32, 3, 3)}


def attend(
    launch: Launcher,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    mask: AttentionMask,
    sinks: Tensor | None,
) -> Tensor:
    kv_heads, size, bits = cache.shape[2], kv_cache.head_size(cache), kv_cache.type_of(cache).bits
    rows, heads, sequences = len(queries), queries.shape[1] // size, len(batch.spans)
    group, (outputs, keys, held, stages) = heads // kv_heads, TILES[size]
    if bits < 16:
        held, stages = 0, 2  # The registers go to the warpgroup that dequantises.
    if mask.window or mask.first:
        keys = min(keys, PAGE_TOKENS)  # A longer step could read a page that is out of reach.
    across, tiles = kv_heads * size // outputs, -(-batch.longest * group // _ROWS)
    # A short turn after a long context has too few query rows to fill the GPU, so the keys are split too.
    splits = min(_MAX_SPLITS, max(1, launch.num_sms // (across * -(-rows * group // _ROWS))))

    out = torch.empty_like(queries)
    parts = torch.empty(rows, heads, splits, size + 4, device=out.device) if splits > 1 else out
    shared_bytes = 2 * _ROWS * (size - 64 * held) + stages * (2 * keys * (size + outputs) + 32) + 1024
    flags, given = optional_inputs(mask.last_visible(batch), sinks if splits == 1 else None)
    function = f"attend_hopper<{size}, {outputs}, {keys}, {bits}, {held}, {stages}{flags}>"
    launch(
        Kernel("attention_hopper.cu", function, 12, shared_bytes, cluster=1),
        (across * splits, tiles, sequences),
        *(queries, cache, parts, batch.positions, batch.slots, batch.spans, batch.page_table),
        *(batch.page_table.shape[1], group, splits, float(scale)),
        *(*mask_arguments(mask), *given),
    )
    if splits > 1:
        flags, given = optional_inputs(sinks)
        join = Kernel("attention_hopper.cu", f"join_prefill_splits<{size}{flags}>", 1)
        launch(join, (rows, heads, 1), parts, out, batch.positions, splits, *given)
    return out
