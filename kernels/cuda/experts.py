"""Launches `src/routing.cu` and the experts' products. No grid depends on the routes, so a graph can hold them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.cuda.matmul import Matrix
from tandem.kernels.cuda.packing import Packed
from tandem.kernels.formats import CUDA_TILE_ROWS, FORMATS
from tandem.kernels.interface import Experts, Routes
from tandem.kernels.scratch import EXPERT_JOB_TOKENS

# Up to this many rows of a prompt, an expert has so few tokens that large jobs would be mostly empty.
FEW_ROWS = 192

# Chosen by counting registers and bytes, not by timing: on an H100, all blocks of one token's step are resident at
# once, and a long prefill has three blocks on a multiprocessor.
_FEW_WARPS, _UNSHARED_PIECES, _RING_BYTES = 4, 3, 7 << 10
_MANY_WARPS, _AHEAD = 4, 2
_ADD_GATED = Kernel("routing.cu", "add_gated<8>", 8, 4 * 8)


class _Method(NamedTuple):
    kernel: Kernel
    units: int  # that a block takes


def route(launch: Launcher, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
    rows, experts = logits.shape
    routes = Routes(positions.new_empty(rows, chosen), logits.new_empty(rows, chosen))
    kernel = Kernel("routing.cu", f"route<{experts}, {chosen}>", -(-experts // 32), 4 * (experts + chosen))
    launch(kernel, (rows, 1, 1), logits, positions, *routes)
    return routes


def mix_experts(launch: Launcher, x: Tensor, routes: Routes, experts: Experts[Matrix], invariant: bool) -> Tensor:
    (rows, width), chosen, held = x.shape, routes.choices.shape[1], len(experts.held)
    pairs, inner, activation = rows * chosen, experts.gate.rows // held, experts.activation
    few = invariant or rows <= FEW_ROWS
    size = (8 if rows <= 8 else 16) if few else EXPERT_JOB_TOKENS
    jobs = min(pairs, held + pairs // size)
    owners, members = routes.choices.new_empty(jobs), routes.choices.new_empty(jobs, size)
    launch(
        Kernel("routing.cu", "deal<512>", 16, 4 * (held + 1)),
        (1, 1, 1),
        *(routes.choices, owners, members, pairs, experts.held.start, held, jobs, size),
    )

    def product(lines: Tensor, out: Tensor, sides: tuple[Matrix, Matrix], scales: tuple[Tensor | None, ...]) -> None:
        gated, ((first,), (second,)) = out.dtype == torch.float16, (side.parts for side in sides)
        method = _few_tokens(launch, gated, first, second, size) if few else _many_tokens(gated, first, second, size)
        units = out.shape[1] // (CUDA_TILE_ROWS * (1 if gated else 2))
        launch(
            method.kernel,
            (-(-units // method.units), jobs, 1),
            *(lines, out, owners, members, first.data, second.data, *scales),
            *(out.shape[1], lines.shape[1], pairs // len(lines), *map(float, activation)),
        )

    hidden, terms = x.new_empty(pairs, inner), routes.weights.new_empty(pairs, width)
    product(x, hidden, (experts.gate, experts.up), (experts.gate_scales, experts.up_scales))
    product(hidden, terms, (experts.down, experts.down), (experts.down_scales, experts.down_scales))
    out = terms.new_empty(rows, width)
    launch(
        Kernel("routing.cu", f"combine<{chosen}, 128>", 4),
        (rows, -(-width // (4 * 128)), 1),
        *(terms, *routes, out, width, experts.held.start, held),
    )
    return out


def add_gated(launch: Launcher, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
    launch(_ADD_GATED, (len(x), 1, 1), total, term, x, gate, x.shape[1])


def _few_tokens(launch: Launcher, gated: bool, first: Packed, second: Packed, tokens: int) -> _Method:
    """The token count must have no say in how many warps share a tile."""
    pieces = max(first.data.shape[1], second.data.shape[1])
    split = 1 if pieces <= _UNSHARED_PIECES else _FEW_WARPS // 2
    piece_bytes = max(first.data.shape[2], second.data.shape[2])
    stages = min(-(-pieces // split), max(2, _RING_BYTES // piece_bytes))
    warp_bytes = stages * piece_bytes
    ring = "BulkRing" if launch.capability == (9, 0) else "LaneRing"
    shape = f"{int(gated)}, {first.layout}, {second.layout}, {ring}, {_FEW_WARPS}, {split}, {tokens // 8}"
    function = f"expert_product<FewTokens<{shape}, {stages}, {warp_bytes}>>"
    kernel = Kernel("experts_few.cu", function, _FEW_WARPS, _FEW_WARPS * (warp_bytes + 8 * stages))
    return _Method(kernel, _FEW_WARPS // 2 // split)


def _many_tokens(gated: bool, first: Packed, second: Packed, tokens: int) -> _Method:
    def stream_bytes(side: Packed) -> int:
        chunks = FORMATS[side.layout].storage("cuda").column_multiple // 64
        return (-(-_AHEAD // chunks) + 1) * side.data.shape[2]

    shared_bytes = (_AHEAD + 1) * 128 * tokens + _MANY_WARPS * (stream_bytes(first) + stream_bytes(second))
    shape = f"{int(gated)}, {first.layout}, {second.layout}, {_MANY_WARPS}, {tokens // 8}, {_AHEAD}, {shared_bytes}"
    kernel = Kernel("experts_many.cu", f"expert_product<ManyTokens<{shape}>>", _MANY_WARPS, shared_bytes)
    return _Method(kernel, _MANY_WARPS)
