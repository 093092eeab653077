"""Groups tokens by expert on a GPU, and launches the experts' matmuls."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.ops.matmul.config import SHARED_BYTES, MatmulConfig, piece_chunks
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix, chosen_config
from tandem.kernels.ops.moe.interface import EXPERT_JOB_TOKENS, LocalExperts
from tandem.kernels.quant.cuda_packing import Packed
from tandem.kernels.quant.formats import CUDA_TILE_ROWS
from tandem.kernels.runtime.launch import Kernel, Launcher

# Up to this many rows of a prompt, an expert has so few tokens that large jobs would be mostly empty.
FEW_TOKENS = 192

_UNSHARED_PIECES, _RING_BYTES = 3, 7 << 10


class Jobs(NamedTuple):
    owners: Tensor
    members: Tensor
    pairs: int


def assign_jobs(launch: Launcher, choices: Tensor, held: range, size: int) -> Jobs:
    pairs = choices.numel()
    count = min(pairs, len(held) + pairs // size)
    owners, members = choices.new_empty(count), choices.new_empty(count, size)
    kernel = Kernel("routing.cu", "assign_jobs<512>", 16, 4 * (len(held) + 1))
    launch(kernel, (1, 1, 1), choices, owners, members, pairs, held.start, len(held), count, size)
    return Jobs(owners, members, pairs)


class ExpertMatmul:
    """Of a layer's experts: gate and up with their activation if `gated`, or else down.

    `matrix` keeps the tuner's choices, by the rows in a batch.
    """

    def __init__(self, experts: LocalExperts[CudaMatrix], gated: bool) -> None:
        self.experts, self.gated = experts, gated
        self.matrix, other = (experts.gate, experts.up) if gated else (experts.down, experts.down)
        (self._first,), (self._second,) = self.matrix.parts, other.parts
        self._scales = (experts.gate_scales, experts.up_scales) if gated else (experts.down_scales,) * 2
        self.pieces = max(self._first.data.shape[1], self._second.data.shape[1])
        self._piece_bytes = max(self._first.data.shape[2], self._second.data.shape[2])

    @property
    def shape(self) -> tuple[object, ...]:
        return self.gated, self._first.layout, self._second.layout, self.matrix.rows, self.matrix.columns

    def config(self, rows: int, few: bool) -> MatmulConfig:
        choices = self.matrix.decode_choices if few else self.matrix.prefill_choices
        return chosen_config(choices, rows) or self.default_config(rows, few)

    def default_config(self, rows: int, few: bool, splits: int | None = None) -> MatmulConfig:
        """On an H100, all blocks of one token's step are then resident at once. Rows have no say in the splits."""
        if not few:
            return MatmulConfig("many", "LaneRing", 4, 1, EXPERT_JOB_TOKENS // 8, 2)
        splits = splits or (1 if self.pieces <= _UNSHARED_PIECES else 2)
        stages = min(-(-self.pieces // splits), max(2, _RING_BYTES // self._piece_bytes))
        return MatmulConfig(
            "few", self.matrix.default_ring, max(4, 2 * splits), 1, 1 if rows <= 8 else 2, stages, splits
        )

    def fits(self, config: MatmulConfig) -> bool:
        return self._kernel(config).shared_bytes <= SHARED_BYTES

    def __call__(self, launch: Callable[..., None], config: MatmulConfig, lines: Tensor, jobs: Jobs) -> Tensor:
        width = self.matrix.rows // len(self.experts.held)
        out = lines.new_empty(jobs.pairs, width, dtype=torch.float16 if self.gated else torch.float32)
        units = width // (CUDA_TILE_ROWS * (1 if self.gated else 2))
        block_units = config.warps // (2 * config.splits if config.kind == "few" else 1)
        launch(
            self._kernel(config),
            (-(-units // block_units), len(jobs.owners), 1),
            *(lines, out, jobs.owners, jobs.members, self._first.data, self._second.data, *self._scales),
            *(width, lines.shape[1], jobs.pairs // len(lines), *map(float, self.experts.activation)),
        )
        return out

    def _kernel(self, config: MatmulConfig) -> Kernel:
        warps, octets, stages = config.warps, config.octets, config.stages
        sides = f"{int(self.gated)}, {self._first.layout}, {self._second.layout}"
        if config.kind == "few":
            warp_bytes = max(stages * self._piece_bytes, 512 * octets)
            method = f"FewTokens<{sides}, {config.ring}, {warps}, {config.splits}, {octets}, {stages}, {warp_bytes}>"
            return Kernel("moe_few_tokens.cu", f"expert_matmul<{method}>", warps, warps * (warp_bytes + 8 * stages))

        def stream_bytes(side: Packed) -> int:
            return (-(-stages // piece_chunks(side)) + 1) * side.data.shape[2]

        shared_bytes = (stages + 1) * 1024 * octets + warps * (stream_bytes(self._first) + stream_bytes(self._second))
        method = f"ManyTokens<{sides}, {warps}, {octets}, {stages}, {shared_bytes}>"
        return Kernel("moe_many_tokens.cu", f"expert_matmul<{method}>", warps, shared_bytes)
