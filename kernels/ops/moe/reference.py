"""The MoE operations in plain torch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.reference import activate
from tandem.kernels.ops.matmul.interface import Matrix
from tandem.kernels.ops.matmul.reference import Parts, ReferenceMatmul
from tandem.kernels.ops.moe.interface import LocalExperts, MoEOps, Routes, ScoredRouting


class ReferenceRouting(MoEOps[Matrix]):
    def topk_softmax(self, logits: Tensor, top_k: int, positions: Tensor, biases: Tensor | None = None) -> Routes:
        logits = logits if biases is None else logits + biases
        best, ids = (each[:, :top_k] for each in logits.sort(dim=1, descending=True, stable=True))
        weights, padding = torch.stack([row.softmax(0) for row in best]), positions[:, None] < 0
        return Routes(ids.int().masked_fill(padding, -1), weights.masked_fill(padding, 0))

    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        scores = torch.stack([torch.nn.functional.softplus(row).sqrt() for row in logits])
        padding = batch.positions[:, None] < 0
        if scoring.biases is not None:
            ids = (scores + scoring.biases).argsort(dim=1, descending=True, stable=True)[:, : scoring.top_k]
        else:
            assert scoring.table is not None and batch.tokens is not None
            ids = scoring.table[batch.tokens.long()].long()
        weights = scores.gather(1, ids)
        weights = scoring.total * weights / (sum(weights.split(1, 1)) + 1e-20)
        return Routes(ids.int().masked_fill(padding, -1), weights.masked_fill(padding, 0))


class ReferenceMoE(ReferenceRouting[Parts], ReferenceMatmul):
    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[Parts], invariant: bool) -> Tensor:
        def matmul(inputs: Tensor, which: int, scales: Tensor | None, index: int) -> Tensor:
            (blocks,) = (experts.gate, experts.up, experts.down)[which]
            data = blocks.data.chunk(len(experts.local))[index]
            if pooled:
                data = pooled.in_slot(int(pooled.slots[index]))[which].view_as(data)
            own = replace(blocks, data=data)
            return self.linear(inputs, (own,), invariant) * (1 if scales is None else scales[index])

        if pooled := experts.pooled:
            pooled.fetch(routes.expert_ids, invariant)
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts.local):
            rows, places = (routes.expert_ids == expert).nonzero().unbind(1)
            if len(rows):
                own = x[rows] if experts.input_columns is None else x[rows][:, experts.input_columns[index]]
                gates = matmul(own, 0, experts.gate_scales, index)
                ups = matmul(own, 1, experts.up_scales, index)
                outputs = matmul(_hidden(gates, ups, experts, index), 2, experts.down_scales, index)
                outputs = outputs + experts.biases.down[index] if experts.biases else outputs
                out.index_add_(0, rows, routes.weights[rows, places, None] * outputs)
        return out

    def add_shared_expert(self, total: Tensor, shared: Tensor, x: Tensor, gate: Tensor) -> None:
        total += shared * torch.stack([(row * gate).sum().sigmoid() for row in x])[:, None]


def _hidden(gates: Tensor, ups: Tensor, experts: LocalExperts[Parts], index: int) -> Tensor:
    activation, limit = experts.activation, experts.activation.limit
    if biases := experts.biases:
        gates, ups = (gates + biases.gate[index]).clamp(max=limit), (ups + biases.up[index]).clamp(-limit, limit)
        ups, activation = ups + biases.up_offset, activation._replace(limit=math.inf)
    return torch.stack([activate(*row, activation) for row in zip(gates, ups, strict=True)])
