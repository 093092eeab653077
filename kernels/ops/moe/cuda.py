"""Launches the MoE kernels. No grid depends on the routing, so a CUDA graph can capture them."""

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.matmul.cuda import CudaMatmul
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.ops.moe.expert_matmul import FEW_TOKENS, ExpertMatmul, assign_jobs
from tandem.kernels.ops.moe.interface import LocalExperts, MoEOps, Routes, ScoredRouting
from tandem.kernels.runtime.launch import Kernel, Launcher

_ADD_GATED = Kernel("routing.cu", "add_shared_expert<8>", 8, 4 * 8)


class CudaMoE(MoEOps[CudaMatrix], CudaMatmul):
    def __init__(self, launch: Launcher) -> None:
        super().__init__(launch)
        self.untuned_experts: list[tuple[LocalExperts[CudaMatrix], int]] = []

    def topk_softmax(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        rows, experts = logits.shape
        routes = Routes(positions.new_empty(rows, chosen), logits.new_empty(rows, chosen))
        kernel = Kernel("routing.cu", f"topk_softmax<{experts}, {chosen}>", -(-experts // 32), 4 * (experts + chosen))
        self._launch(kernel, (rows, 1, 1), logits, positions, *routes)
        return routes

    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        assert scoring.table is None or batch.tokens is not None
        (rows, experts), chosen = logits.shape, scoring.chosen
        routes, warps = (
            Routes(batch.positions.new_empty(rows, chosen), logits.new_empty(rows, chosen)),
            -(-experts // 32),
        )
        self._launch(
            Kernel(
                "scored_routing.cu", f"topk_sqrt_softplus<{experts}, {chosen}>", warps, 4 * (2 * 32 * warps + chosen)
            ),
            (rows, 1, 1),
            *(logits, scoring.biases, scoring.table, batch.tokens, batch.positions, *routes, float(scoring.total)),
        )
        return routes

    def register_experts(self, experts: LocalExperts[CudaMatrix], chosen: int) -> LocalExperts[CudaMatrix]:
        self.untuned_matrices -= [experts.gate, experts.up, experts.down]
        self.untuned_experts.append((experts, chosen))
        return experts

    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[CudaMatrix], invariant: bool) -> Tensor:
        (rows, width), held = x.shape, experts.held
        up, down, few = ExpertMatmul(experts, True), ExpertMatmul(experts, False), invariant or rows <= FEW_TOKENS
        config = up.config(rows, few)
        jobs = assign_jobs(self._launch, routes.choices, held, 8 * config.octets)
        terms = down(self._launch, down.config(rows, few), up(self._launch, config, x, jobs), jobs)
        out = terms.new_empty(rows, width)
        self._launch(
            Kernel("routing.cu", f"combine<{routes.choices.shape[1]}, 128>", 4),
            (rows, -(-width // (4 * 128)), 1),
            *(terms, *routes, out, width, held.start, len(held)),
        )
        return out

    def add_shared_expert(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        self._launch(_ADD_GATED, (len(x), 1, 1), total, term, x, gate, x.shape[1])
