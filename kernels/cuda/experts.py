"""Launches `src/routing.cu` and the experts' products. No grid depends on the routes, so a graph can hold them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.cuda.matmul import Matrix, chosen_tiling
from tandem.kernels.cuda.packing import Packed
from tandem.kernels.cuda.tilings import SHARED_BYTES, Tiling, piece_chunks
from tandem.kernels.formats import CUDA_TILE_ROWS
from tandem.kernels.interface import Experts, Routes
from tandem.kernels.scratch import EXPERT_JOB_TOKENS

# Up to this many rows of a prompt, an expert has so few tokens that large jobs would be mostly empty.
FEW_ROWS = 192

_UNSHARED_PIECES, _RING_BYTES = 3, 7 << 10
_ADD_GATED = Kernel("routing.cu", "add_gated<8>", 8, 4 * 8)


class Jobs(NamedTuple):
    owners: Tensor
    members: Tensor
    pairs: int


class ExpertProduct:
    """Of a layer's experts: gate and up with their activation if `gated`, or else down.

    `matrix` keeps the tuner's choices, by the rows in a batch.
    """

    def __init__(self, experts: Experts[Matrix], gated: bool) -> None:
        self.experts, self.gated = experts, gated
        self.matrix, other = (experts.gate, experts.up) if gated else (experts.down, experts.down)
        (self._first,), (self._second,) = self.matrix.parts, other.parts
        self._scales = (experts.gate_scales, experts.up_scales) if gated else (experts.down_scales,) * 2
        self.pieces = max(self._first.data.shape[1], self._second.data.shape[1])
        self._piece_bytes = max(self._first.data.shape[2], self._second.data.shape[2])

    @property
    def shape(self) -> tuple[object, ...]:
        return self.gated, self._first.layout, self._second.layout, self.matrix.rows, self.matrix.columns

    def tiling(self, rows: int, few: bool) -> Tiling:
        choices = self.matrix.decode_choices if few else self.matrix.prefill_choices
        return chosen_tiling(choices, rows) or self.usual_tiling(rows, few)

    def usual_tiling(self, rows: int, few: bool, splits: int | None = None) -> Tiling:
        """On an H100, all blocks of one token's step are then resident at once. Rows have no say in the splits."""
        if not few:
            return Tiling("many", "LaneRing", 4, 1, EXPERT_JOB_TOKENS // 8, 2)
        splits = splits or (1 if self.pieces <= _UNSHARED_PIECES else 2)
        stages = min(-(-self.pieces // splits), max(2, _RING_BYTES // self._piece_bytes))
        return Tiling("few", self.matrix.usual_ring, max(4, 2 * splits), 1, 1 if rows <= 8 else 2, stages, splits)

    def fits(self, tiling: Tiling) -> bool:
        return self._kernel(tiling).shared_bytes <= SHARED_BYTES

    def __call__(self, launch: Callable[..., None], tiling: Tiling, lines: Tensor, jobs: Jobs) -> Tensor:
        width = self.matrix.rows // len(self.experts.held)
        out = lines.new_empty(jobs.pairs, width, dtype=torch.float16 if self.gated else torch.float32)
        units = width // (CUDA_TILE_ROWS * (1 if self.gated else 2))
        block_units = tiling.warps // (2 * tiling.splits if tiling.kind == "few" else 1)
        launch(
            self._kernel(tiling),
            (-(-units // block_units), len(jobs.owners), 1),
            *(lines, out, jobs.owners, jobs.members, self._first.data, self._second.data, *self._scales),
            *(width, lines.shape[1], jobs.pairs // len(lines), *map(float, self.experts.activation)),
        )
        return out

    def _kernel(self, tiling: Tiling) -> Kernel:
        warps, octets, stages = tiling.warps, tiling.octets, tiling.stages
        sides = f"{int(self.gated)}, {self._first.layout}, {self._second.layout}"
        if tiling.kind == "few":
            warp_bytes = max(stages * self._piece_bytes, 512 * octets)
            method = f"FewTokens<{sides}, {tiling.ring}, {warps}, {tiling.splits}, {octets}, {stages}, {warp_bytes}>"
            return Kernel("experts_few.cu", f"expert_product<{method}>", warps, warps * (warp_bytes + 8 * stages))

        def stream_bytes(side: Packed) -> int:
            return (-(-stages // piece_chunks(side)) + 1) * side.data.shape[2]

        shared_bytes = (stages + 1) * 1024 * octets + warps * (stream_bytes(self._first) + stream_bytes(self._second))
        method = f"ManyTokens<{sides}, {warps}, {octets}, {stages}, {shared_bytes}>"
        return Kernel("experts_many.cu", f"expert_product<{method}>", warps, shared_bytes)


def route(launch: Launcher, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
    rows, experts = logits.shape
    routes = Routes(positions.new_empty(rows, chosen), logits.new_empty(rows, chosen))
    kernel = Kernel("routing.cu", f"route<{experts}, {chosen}>", -(-experts // 32), 4 * (experts + chosen))
    launch(kernel, (rows, 1, 1), logits, positions, *routes)
    return routes


def deal(launch: Launcher, choices: Tensor, held: range, size: int) -> Jobs:
    pairs = choices.numel()
    count = min(pairs, len(held) + pairs // size)
    owners, members = choices.new_empty(count), choices.new_empty(count, size)
    kernel = Kernel("routing.cu", "deal<512>", 16, 4 * (len(held) + 1))
    launch(kernel, (1, 1, 1), choices, owners, members, pairs, held.start, len(held), count, size)
    return Jobs(owners, members, pairs)


def mix_experts(launch: Launcher, x: Tensor, routes: Routes, experts: Experts[Matrix], invariant: bool) -> Tensor:
    (rows, width), held = x.shape, experts.held
    up, down, few = ExpertProduct(experts, True), ExpertProduct(experts, False), invariant or rows <= FEW_ROWS
    tiling = up.tiling(rows, few)
    jobs = deal(launch, routes.choices, held, 8 * tiling.octets)
    terms = down(launch, down.tiling(rows, few), up(launch, tiling, x, jobs), jobs)
    out = terms.new_empty(rows, width)
    launch(
        Kernel("routing.cu", f"combine<{routes.choices.shape[1]}, 128>", 4),
        (rows, -(-width // (4 * 128)), 1),
        *(terms, *routes, out, width, held.start, len(held)),
    )
    return out


def add_gated(launch: Launcher, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
    launch(_ADD_GATED, (len(x), 1, 1), total, term, x, gate, x.shape[1])
