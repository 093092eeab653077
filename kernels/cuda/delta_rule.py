"""Launches Gated DeltaNet: `src/delta_rule.cu` in decode, and `src/delta_rule_chunked.cu` in prefill."""

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import Batch, DeltaHeads, DeltaState
from tandem.kernels.scratch import DELTA_CHUNK, DELTA_SOLVED_BYTES

_WARPS, _LINES, _TILE = 4, 32, 16


def delta_rule(launch: Launcher, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
    if batch.invariant and batch.longest > state.longest:
        raise ValueError(f"the state has room for decode runs of {state.longest} rows, not {batch.longest}")
    shape = f"Delta<{heads.keys}, {heads.values}, {heads.size}, {len(heads.convolution)}, {state.longest}>"
    rows = len(projected)
    read = projected.new_empty(rows, heads.values * heads.size)
    (_decode if batch.invariant else _prefill)(launch, shape, projected, read, heads, state, batch)
    out = torch.empty_like(read, dtype=torch.float16)
    launch(
        Kernel("delta_rule.cu", f"delta_finish<{shape}>", _WARPS),
        (rows, -(-heads.values // _WARPS), 1),
        *(projected, read, out, heads.norm, state.inputs, state.settled, batch.positions, batch.slots),
        *(rows, int(batch.invariant), float(heads.epsilon)),
    )
    return out


def _decode(
    launch: Launcher, shape: str, projected: Tensor, read: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch
) -> None:
    launch(
        Kernel("delta_rule.cu", f"delta_decode<{shape}>", _WARPS, _TILE * 4 * (2 * heads.size + _LINES + 4)),
        (heads.size // _LINES, heads.values, len(batch.spans)),
        *(projected, read, heads.convolution, heads.rates, heads.biases, state.inputs, *_scan_arguments(state, batch)),
    )


def _prefill(
    launch: Launcher, shape: str, projected: Tensor, read: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch
) -> None:
    file, shape, sequences = "delta_rule_chunked.cu", f"Chunked{shape}", len(batch.spans)
    chunks, all_chunks = -(-batch.longest // DELTA_CHUNK), len(projected) // DELTA_CHUNK + sequences
    convolved = projected.new_empty(len(projected), heads.channels, dtype=torch.float16)
    solved = projected.new_empty(all_chunks, heads.values, DELTA_SOLVED_BYTES, dtype=torch.uint8)
    launch(
        Kernel(file, f"delta_convolve<{shape}>", 4),
        (2 * heads.keys + heads.values, chunks, sequences),
        *(projected, convolved, heads.convolution, state.inputs, batch.positions, batch.slots, batch.spans),
    )
    query_key_bytes = 2 * 2 * DELTA_CHUNK * (heads.size + 8)
    launch(
        Kernel(file, f"delta_solve<{shape}>", 4, query_key_bytes + 6 * 4 * DELTA_CHUNK * (DELTA_CHUNK + 4)),
        (heads.keys, chunks, sequences),
        *(projected, convolved, solved, heads.rates, heads.biases, batch.spans),
    )
    warps, stages = 2 if heads.size % 64 else 4, 3 if heads.size <= 128 else 2
    stage_bytes = query_key_bytes + 2 * DELTA_CHUNK * (16 * warps + 8) + DELTA_SOLVED_BYTES
    launch(
        Kernel(file, f"delta_scan<{shape}, {warps}, {stages}>", warps, stages * stage_bytes),
        (heads.size // (16 * warps), heads.values, sequences),
        *(convolved, solved, read, *_scan_arguments(state, batch)),
    )


def _scan_arguments(state: DeltaState, batch: Batch) -> tuple[Tensor, ...]:
    records = state.keys, state.updates, state.decays
    return batch.positions, batch.slots, batch.spans, state.matrices, state.settled, *records
