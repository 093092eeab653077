"""Launches the MoE kernels. No grid depends on the routing, so a CUDA graph can capture them."""

from dataclasses import replace
from typing import cast

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.matmul.cuda import CudaMatmul
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.ops.moe.cuda_pool import CudaExpertPool
from tandem.kernels.ops.moe.expert_matmul import FEW_TOKENS, ExpertMatmul, assign_jobs
from tandem.kernels.ops.moe.interface import LocalExperts, MoEOps, Routes, ScoredRouting
from tandem.kernels.runtime.launch import Kernel, Launcher

_GATHER_INPUTS = Kernel("routing.cu", "gather_inputs<256>", 8)
# Up to this many tokens make one job for each expert. The matmuls then copy the pool's misses while they compute.
_FUSED_COPY_TOKENS = 16


class CudaMoE(MoEOps[CudaMatrix], CudaMatmul):
    def __init__(self, launch: Launcher) -> None:
        super().__init__(launch)
        self.untuned_experts: list[tuple[LocalExperts[CudaMatrix], int]] = []

    def topk_softmax(self, logits: Tensor, top_k: int, positions: Tensor, biases: Tensor | None = None) -> Routes:
        tokens, experts = logits.shape
        routes = Routes(positions.new_empty(tokens, top_k), logits.new_empty(tokens, top_k))
        sizes = f"{experts}, {top_k}, {int(biases is not None)}"
        kernel = Kernel("routing.cu", f"topk_softmax<{sizes}>", -(-experts // 32), 4 * (33 + 2 * experts + top_k))
        self.launch(kernel, (tokens, 1, 1), logits, positions, *routes, biases)
        return routes

    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        assert scoring.table is None or batch.tokens is not None
        (tokens, experts), top_k, warps = logits.shape, scoring.top_k, -(-logits.shape[1] // 32)
        routes = Routes(batch.positions.new_empty(tokens, top_k), logits.new_empty(tokens, top_k))
        self.launch(
            Kernel("routing.cu", f"topk_sqrt_softplus<{experts}, {top_k}>", warps, 4 * (2 * 32 * warps + top_k)),
            (tokens, 1, 1),
            *(logits, scoring.biases, scoring.table, batch.tokens, batch.positions, *routes, float(scoring.total)),
        )
        return routes

    def register_experts(self, experts: LocalExperts[CudaMatrix], top_k: int) -> LocalExperts[CudaMatrix]:
        self.untuned_matrices -= [experts.gate, experts.up, experts.down]
        timed = replace(experts, pooled=experts.pooled.for_tuning()) if experts.pooled else experts
        self.untuned_experts.append((timed, top_k))
        return experts

    def new_expert_pool(self, slots: int, slot_bytes: int, layers: int, extra: int = 0) -> CudaExpertPool:
        return CudaExpertPool(slots, slot_bytes, layers, self.launch, extra)

    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[CudaMatrix], invariant: bool) -> Tensor:
        (tokens, width), local = x.shape, experts.local
        few, missed = invariant or tokens <= FEW_TOKENS, None
        if pooled := experts.pooled:
            if invariant and tokens <= _FUSED_COPY_TOKENS:
                missed = cast(CudaExpertPool, pooled.pool).missed
            pooled.fetch(routes.expert_ids, invariant, copy=missed is None)
        up, down = ExpertMatmul(experts, True, missed), ExpertMatmul(experts, False, missed)
        config = up.config(tokens, few)
        jobs = assign_jobs(self.launch, routes.expert_ids, local, 8 * config.token_tiles)
        hidden = up(self.launch, config, self._expert_inputs(x, routes, experts), jobs)
        outputs = down(self.launch, down.config(tokens, few), hidden, jobs)
        out = outputs.new_empty(tokens, width)
        self.launch(
            Kernel("routing.cu", f"combine<{routes.expert_ids.shape[1]}, 128>", 4),
            (tokens, -(-width // (4 * 128)), 1),
            *(outputs, *routes, out, width, local.start, len(local)),
        )
        return out

    def add_shared_expert(self, total: Tensor, shared: Tensor, x: Tensor, gate: Tensor) -> None:
        kernel = Kernel("routing.cu", f"add_shared_expert<{x.shape[1]}, 8>", 8, 4 * 8)
        self.launch(kernel, (len(x), 1, 1), total, shared, x, gate)

    def _expert_inputs(self, x: Tensor, routes: Routes, experts: LocalExperts[CudaMatrix]) -> Tensor:
        """Return x, or a row for each pair in its expert's order. That is freed before down's larger output exists."""
        if experts.input_columns is None:
            return x
        ids, width, local = routes.expert_ids, x.shape[1], experts.local
        out, sizes = x.new_empty(ids.numel(), width), (width, ids.shape[1], local.start, len(local))
        self.launch(_GATHER_INPUTS, (len(out), -(-width // 256), 1), x, ids, experts.input_columns, out, *sizes)
        return out
