"""Launches `src/scored.cu`."""

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import Activation, Batch, Routes, Scoring

_ACTIVATE = Kernel("scored.cu", "activate_within<128>", 4)


def route_by_scores(launch: Launcher, logits: Tensor, scoring: Scoring, batch: Batch) -> Routes:
    assert scoring.table is None or batch.tokens is not None
    (rows, experts), chosen = logits.shape, scoring.chosen
    routes, warps = Routes(batch.positions.new_empty(rows, chosen), logits.new_empty(rows, chosen)), -(-experts // 32)
    launch(
        Kernel("scored.cu", f"route_by_scores<{experts}, {chosen}>", warps, 4 * (2 * 32 * warps + chosen)),
        (rows, 1, 1),
        *(logits, scoring.biases, scoring.table, batch.tokens, batch.positions, *routes, float(scoring.total)),
    )
    return routes


def activate(launch: Launcher, both: Tensor, activation: Activation) -> Tensor:
    rows, width = len(both), both.shape[1] // 2
    out = both.new_empty(rows, width, dtype=torch.float16)
    launch(_ACTIVATE, (rows, -(-width // (2 * 128)), 1), both, out, width, *map(float, activation))
    return out
