"""Calls `csrc/moe.h`. `topk_sqrt_softplus` runs the reference."""

import ctypes
from ctypes import byref

import torch
from torch import Tensor, float32, int32

from tandem.kernels.batch import Batch
from tandem.kernels.ops.matmul.cpu import CpuMatmul, CpuMatrix
from tandem.kernels.ops.moe.interface import EXPERT_WIDTH_MULTIPLE, LocalExperts, MoEOps, Routes, ScoredRouting
from tandem.kernels.ops.moe.reference import topk_sqrt_softplus
from tandem.kernels.runtime.cpu_library import address_of, c_struct

CLocalExperts = c_struct(p="gate gate_scales up up_scales down down_scales", i="first held", f="slope cubic limit")


class CpuMoE(MoEOps[CpuMatrix], CpuMatmul):
    signatures = "topk_softmax pppiiipp>, fused_moe pppppiip>, add_shared_expert pppppii>"

    def topk_softmax(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        rows, experts = logits.shape
        if not 0 < chosen <= experts:
            raise ValueError(f"A row cannot choose {chosen} of {experts} experts.")
        routes = Routes(torch.empty(rows, chosen, dtype=int32), torch.empty(rows, chosen, dtype=float32))
        inputs = address_of(logits, float32, rows, experts), address_of(positions, int32, rows)
        self._library.topk_softmax(self._pool, *inputs, rows, experts, chosen, *(each.data_ptr() for each in routes))
        return routes

    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        return topk_sqrt_softplus(logits, scoring, batch)

    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[CpuMatrix], invariant: bool) -> Tensor:
        (rows, chosen), width = routes.choices.shape, experts.gate.columns
        out = torch.empty(rows, width, dtype=float32)
        self._library.fused_moe(
            self._pool,
            byref(_experts(experts)),
            address_of(x, float32, rows, width),
            address_of(routes.choices, int32, rows, chosen),
            address_of(routes.weights, float32, rows, chosen),
            rows,
            chosen,
            out.data_ptr(),
        )
        return out

    def add_shared_expert(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        rows, width = total.shape
        inputs = (address_of(each, float32, rows, width) for each in (total, term, x))
        self._library.add_shared_expert(self._pool, *inputs, address_of(gate, float32, width), rows, width)


def _experts(experts: LocalExperts[CpuMatrix]) -> ctypes.Structure:
    held, width, inner = len(experts.held), experts.gate.columns, experts.down.columns
    fields: list[int | None] = []
    for matrix, scales, rows, columns in (
        (experts.gate, experts.gate_scales, inner, width),
        (experts.up, experts.up_scales, inner, width),
        (experts.down, experts.down_scales, width, inner),
    ):
        if (len(matrix.parts), matrix.rows, matrix.columns) != (
            1,
            held * rows,
            columns,
        ) or rows % EXPERT_WIDTH_MULTIPLE:
            raise ValueError(f"A matrix of {matrix.rows} by {matrix.columns} is not {held} experts in whole tiles.")
        fields += ctypes.addressof(matrix.parts), address_of(scales, float32, held)
    return CLocalExperts(*fields, experts.held.start, held, *experts.activation)
