"""Groups tokens by expert on a GPU, and launches the experts' matmuls."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.ops.matmul.config import SHARED_BYTES, MatmulConfig, piece_chunks
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix, chosen_config
from tandem.kernels.ops.moe.interface import EXPERT_JOB_TOKENS, LocalExperts
from tandem.kernels.quant.formats import CUDA_TILE_ROWS
from tandem.kernels.runtime.launch import Argument, Kernel, Launcher

# In a prefill of up to this many tokens, each expert gets so few that large jobs would be mostly empty.
FEW_TOKENS = 192

_UNSHARED_PIECES, _RING_BYTES = 3, 7 << 10


class Jobs(NamedTuple):
    job_experts: Tensor
    job_pairs: Tensor
    pairs: int


def assign_jobs(launch: Launcher, ids: Tensor, local: range, size: int) -> Jobs:
    pairs = ids.numel()
    count = min(pairs, len(local) + pairs // size)
    job_experts, job_pairs = ids.new_empty(count), ids.new_empty(count, size)
    kernel = Kernel("routing.cu", "assign_jobs<512>", 16, 4 * (len(local) + 1))
    launch(kernel, (1, 1, 1), ids, job_experts, job_pairs, pairs, local.start, len(local), count, size)
    return Jobs(job_experts, job_pairs, pairs)


class ExpertMatmul:
    """One matmul of a layer's experts. It is gate and up with their activation if `gated`, and otherwise down.

    `matrix` stores the tuner's choices for each token count.
    """

    def __init__(self, experts: LocalExperts[CudaMatrix], gated: bool, missed: Tensor | None = None) -> None:
        """`missed` marks the experts that a kernel for few tokens must read from host memory, and add to the pool."""
        self.experts, self.gated = experts, gated
        self.matrix, other = (experts.gate, experts.up) if gated else (experts.down, experts.down)
        (self._first,), (self._second,) = self.matrix.parts, other.parts
        self._scales = (experts.gate_scales, experts.up_scales) if gated else (experts.down_scales,) * 2
        # The kernel's kind, from `moe.cuh`, and the launch arguments that it adds.
        self._kind, self._extras = f"ExpertMatmul<{int(gated)}>", list[Argument]()
        if biases := experts.biases:
            self._kind = f"BiasedMatmul<{int(gated)}>"
            self._extras += [*(biases[:2] if gated else [biases.down] * 2), float(biases.up_offset)]
        self._weights = self._first.data, self._second.data
        if pooled := experts.pooled:
            (gate, up, down), stored = pooled.cached, pooled.stored
            self._kind, self._weights = f"PooledMatmul<{self._kind}>", (gate, up) if gated else (down, down)
            self._extras += [pooled.slots, pooled.pool.offsets, missed, *(stored[:2] if gated else [stored[2]] * 2)]
        self.pieces = max(self._first.data.shape[1], self._second.data.shape[1])
        self._piece_bytes = max(self._first.data.shape[2], self._second.data.shape[2])

    @property
    def shape(self) -> tuple[object, ...]:
        return self.gated, self._first.layout, self._second.layout, self.matrix.rows, self.matrix.columns

    def config(self, tokens: int, few: bool) -> MatmulConfig:
        choices = self.matrix.decode_choices if few else self.matrix.prefill_choices
        return chosen_config(choices, tokens) or self.default_config(tokens, few)

    def default_config(self, tokens: int, few: bool) -> MatmulConfig:
        """On an H100, this makes all blocks of a one-token step resident at once. The splits ignore `tokens`."""
        if not few:
            return MatmulConfig("many", "LaneRing", 4, 1, EXPERT_JOB_TOKENS // 8, 2)
        splits = 1 if self.pieces <= _UNSHARED_PIECES else 2
        # With few tokens, a deeper ring made a whole step slower.
        depth, token_tiles = (2, 1) if tokens <= 8 else (max(2, _RING_BYTES // self._piece_bytes), 2)
        stages = min(-(-self.pieces // splits), depth)
        return MatmulConfig("few", self.matrix.default_ring, 4, 1, token_tiles, stages, splits)

    def fits(self, config: MatmulConfig) -> bool:
        return self._kernel(config).shared_bytes <= SHARED_BYTES

    def __call__(self, launch: Callable[..., None], config: MatmulConfig, x: Tensor, jobs: Jobs) -> Tensor:
        width = self.matrix.rows // len(self.experts.local)
        out = x.new_empty(jobs.pairs, width, dtype=torch.float16 if self.gated else torch.float32)
        units = width // (CUDA_TILE_ROWS * (1 if self.gated else 2))
        block_units = config.warps // (2 * config.splits if config.kind == "few" else 1)
        launch(
            self._kernel(config),
            (-(-units // block_units), len(jobs.job_experts), 1),
            *(x, out, jobs.job_experts, jobs.job_pairs, *self._weights, *self._scales),
            *(width, x.shape[1], jobs.pairs // len(x), len(self.experts.local)),
            *(*map(float, self.experts.activation), *self._extras),
        )
        return out

    def _kernel(self, config: MatmulConfig) -> Kernel:
        warps, token_tiles, stages = config.warps, config.token_tiles, config.stages
        sides = f"{self._kind}, {self._first.layout}, {self._second.layout}"
        if config.kind == "few":
            warp_bytes = max(stages * self._piece_bytes, 512 * token_tiles)
            sizes = f"{warps}, {config.splits}, {token_tiles}, {stages}, {warp_bytes}"
            function = f"expert_matmul<FewTokens<{sides}, {config.ring}, {sizes}>>"
            return Kernel("moe_few_tokens.cu", function, warps, warps * (warp_bytes + 8 * stages))
        streams = ((-(-stages // piece_chunks(side)) + 1) * side.data.shape[2] for side in (self._first, self._second))
        shared_bytes = (stages + 1) * 1024 * token_tiles + warps * sum(streams)
        method = f"ManyTokens<{sides}, {warps}, {token_tiles}, {stages}, {shared_bytes}>"
        return Kernel("moe_many_tokens.cu", f"expert_matmul<{method}>", warps, shared_bytes)
