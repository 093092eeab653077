"""Calls `csrc/moe.h`. `topk_sqrt_softplus` runs the reference."""

import ctypes
from ctypes import byref

import torch
from torch import Tensor, float32, int32

from tandem.kernels.ops.matmul.cpu import CpuMatmul, CpuMatrix
from tandem.kernels.ops.moe.interface import EXPERT_WIDTH_MULTIPLE, LocalExperts, Routes
from tandem.kernels.ops.moe.reference import ReferenceRouting
from tandem.kernels.runtime.cpu_library import address_of, c_struct

CLocalExperts = c_struct(
    p="gate gate_scales gate_biases gate_cached up up_scales up_biases up_cached "
    "down down_scales down_biases down_cached input_columns slots slot_offsets",
    i="first local",
    f="slope cubic limit up_offset",
)


class CpuMoE(ReferenceRouting[CpuMatrix], CpuMatmul):
    signatures = "topk_softmax pppiiipp>, fused_moe pppppiip>, add_shared_expert pppppii>"

    def topk_softmax(self, logits: Tensor, top_k: int, positions: Tensor, biases: Tensor | None = None) -> Routes:
        logits = logits if biases is None else logits + biases
        tokens, experts = logits.shape
        if not 0 < top_k <= experts:
            raise ValueError(f"A token cannot choose {top_k} of {experts} experts.")
        routes = Routes(torch.empty(tokens, top_k, dtype=int32), torch.empty(tokens, top_k, dtype=float32))
        inputs = address_of(logits, float32, tokens, experts), address_of(positions, int32, tokens)
        self._library.topk_softmax(self._pool, *inputs, tokens, experts, top_k, *(each.data_ptr() for each in routes))
        return routes

    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[CpuMatrix], invariant: bool) -> Tensor:
        (tokens, top_k), width = routes.expert_ids.shape, experts.gate.columns
        if experts.pooled:
            experts.pooled.fetch(routes.expert_ids, invariant)
        out = torch.empty(tokens, width, dtype=float32)
        ids = address_of(routes.expert_ids, int32, tokens, top_k)
        weights = address_of(routes.weights, float32, tokens, top_k)
        inputs, described = address_of(x, float32, tokens, width), _experts(experts)
        self._library.fused_moe(self._pool, byref(described), inputs, ids, weights, tokens, top_k, out.data_ptr())
        return out

    def add_shared_expert(self, total: Tensor, shared: Tensor, x: Tensor, gate: Tensor) -> None:
        tokens, width = total.shape
        inputs = (address_of(each, float32, tokens, width) for each in (total, shared, x))
        self._library.add_shared_expert(self._pool, *inputs, address_of(gate, float32, width), tokens, width)


def _experts(experts: LocalExperts[CpuMatrix]) -> ctypes.Structure:
    local, width, intermediate = len(experts.local), experts.gate.columns, experts.down.columns
    fields: list[int | None] = []
    gate_biases, up_biases, down_biases, up_offset = experts.biases or (None, None, None, 0.0)
    pooled = experts.pooled
    gate_cached, up_cached, down_cached = [each.data_ptr() for each in pooled.cached] if pooled else [None] * 3
    for matrix, scales, biases, cached, rows, columns in (
        (experts.gate, experts.gate_scales, gate_biases, gate_cached, intermediate, width),
        (experts.up, experts.up_scales, up_biases, up_cached, intermediate, width),
        (experts.down, experts.down_scales, down_biases, down_cached, width, intermediate),
    ):
        shape = len(matrix.parts), matrix.rows, matrix.columns
        if shape != (1, local * rows, columns) or rows % EXPERT_WIDTH_MULTIPLE:
            raise ValueError(f"A matrix of {matrix.rows} by {matrix.columns} is not {local} experts in whole tiles.")
        fields += ctypes.addressof(matrix.parts), address_of(scales, float32, local)
        fields += address_of(biases, float32, local, rows), cached
    fields.append(address_of(experts.input_columns, int32, local, width))
    fields += (address_of(pooled.slots, int32, local), pooled.pool.offsets.data_ptr()) if pooled else (None, None)
    return CLocalExperts(*fields, experts.local.start, local, *experts.activation, up_offset)
