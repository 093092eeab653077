"""Launches `src/delta_rule.cu`: two kernels in decode, three in prefill."""

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import Batch, DeltaHeads, DeltaState

_WARPS, _LINES, _TILE = 4, 32, 16


def delta_rule(launch: Launcher, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
    if batch.invariant and batch.longest > state.longest:
        raise ValueError(f"the state has room for decode runs of {state.longest} rows, not {batch.longest}")
    shape = f"Delta<{heads.keys}, {heads.values}, {heads.size}, {len(heads.convolution)}, {state.longest}>"

    def kernel(name: str, tiles: int = 0) -> Kernel:
        return Kernel(
            "delta_rule.cu", f"delta_{name}<{shape}>", _WARPS, tiles * _TILE * 4 * (2 * heads.size + _LINES + 4)
        )

    rows, blocks = len(projected), (heads.size // _LINES, heads.values, len(batch.spans))
    read = projected.new_empty(rows, heads.values * heads.size)
    out = torch.empty_like(read, dtype=torch.float16)
    places = batch.positions, batch.slots
    filters = heads.convolution, heads.rates, heads.biases, state.inputs
    runs = *places, batch.spans, state.matrices, state.settled, state.keys, state.updates, state.decays
    if batch.invariant:
        launch(kernel("decode", tiles=1), blocks, projected, read, *filters, *runs)
    else:
        convolved, gates = projected.new_empty(rows, heads.channels), projected.new_empty(rows, heads.values, 4)
        grid = (-(-rows // _WARPS), 2 * heads.keys + heads.values, 1)
        launch(kernel("prepare"), grid, projected, convolved, gates, *filters, *places, rows)
        launch(kernel("prefill", tiles=2), blocks, convolved, gates, read, *runs)
    launch(
        kernel("finish"),
        (rows, -(-heads.values // _WARPS), 1),
        *(projected, read, out, heads.norm, state.inputs, state.settled, *places),
        *(rows, int(batch.invariant), float(heads.epsilon)),
    )
    return out
