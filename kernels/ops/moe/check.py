"""Compares a backend's MoE operations with the reference."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.batch import to_device
from tandem.kernels.ops.activation.check import check_act_and_mul
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import KernelError, make_batch, require_close, require_invariant
from tandem.kernels.ops.matmul.check import random_weight
from tandem.kernels.ops.moe.interface import ExpertBiases, LocalExperts, MoEOps, Routes, ScoredRouting
from tandem.kernels.ops.moe.reference import ReferenceMoE
from tandem.kernels.quant.tensor import QuantTensor

_REFERENCE = ReferenceMoE()


def check_routing(kernels: MoEOps[Any], experts: int = 70, top_k: int = 6, biased: bool = False) -> None:
    """Route a token with ties, a token with logits far from zero, and padding with NaNs."""
    logits, positions = 2 * torch.randn(5, experts), torch.tensor([7, 0, 1, -1, 9], dtype=torch.int32)
    logits[1], logits[2], logits[3] = (logits[1] / 4).round(), logits[2] - 300, torch.nan
    biases, device = [torch.randn(experts).round()] * biased, kernels.device
    ours = kernels.topk_softmax(logits.to(device), top_k, positions.to(device), *(each.to(device) for each in biases))
    expected = _REFERENCE.topk_softmax(logits, top_k, positions, *biases)
    if not ours.expert_ids.cpu().equal(expected.expert_ids):
        raise KernelError("routing chooses other experts than the reference")
    require_close("the vector of routing weights", ours.weights, expected.weights)


def check_scored_routing(kernels: Any, experts: int = 70, top_k: int = 6) -> None:
    """Route a token with ties, tokens with logits far from zero, and padding with NaNs.

    The models that route this way also clamp their activation, so that is checked too.
    """
    logits, biases = 2 * torch.randn(5, experts), (torch.randn(experts) * 2).round() / 4
    logits[1], logits[2], logits[3], logits[4] = 0, logits[2] + 100, logits[3] - 10, torch.nan
    batch = make_batch([(0, 3, 4)], torch.zeros(1, 1, dtype=torch.int32), True)
    batch = replace(batch, tokens=torch.tensor([8, 0, 3, 8, 0], dtype=torch.int32))
    table = torch.rand(9, experts).argsort()[:, :top_k].int()
    for scoring in ScoredRouting(top_k, 1.5, biases=biases), ScoredRouting(top_k, 1.5, table=table):
        device = kernels.device
        ours = kernels.topk_sqrt_softplus(logits.to(device), to_device(scoring, device), to_device(batch, device))
        expected = _REFERENCE.topk_sqrt_softplus(logits, scoring, batch)
        if not ours.expert_ids.cpu().equal(expected.expert_ids):
            raise KernelError("routing by scores chooses other experts than the reference")
        require_close("the vector of routing weights", ours.weights, expected.weights)
    check_act_and_mul(kernels)


def check_fused_moe(
    kernels: MoEOps[Any],
    types: tuple[str, str, str],
    width: int,
    intermediate: int,
    activation: Activation = SILU,
    biased: bool = False,
    pooled: bool = False,
) -> None:
    """`types` names the formats of gate, up and down. Three of five experts are local: one popular and two rare.

    If `pooled`, they are three layers that evict each other from the smallest pool, and the last is compared.
    """
    local, tokens = range(1, 4), 200
    shapes = (intermediate, width), (intermediate, width), (width, intermediate)
    stacks = [random_weight(name, len(local) * m, n) for name, (m, n) in zip(types, shapes, strict=True)]
    scales = [(0.5 + torch.rand(len(local))) / _typical_norm(stack) for stack in stacks]
    biases = [torch.randn(len(local), rows) for rows, _ in shapes if biased]

    def experts_on(device: MoEOps[Any]) -> LocalExperts[Any]:
        gate, up, down = (device.matrix([stack]) for stack in stacks)
        gate_scales, up_scales, down_scales = (each.to(device.device) for each in scales)
        experts = LocalExperts(local, gate, up, down, activation, gate_scales, up_scales, down_scales)
        if not biased:
            return experts
        gate, up, down = (each.to(device.device) for each in biases)
        return replace(experts, biases=ExpertBiases(gate, up, down, 1.0))

    ids = torch.tensor([0, 4], dtype=torch.int32).repeat(tokens, 1)
    ids[:19, 1], ids[-51:, 0], ids[2:12:2, 0], ids[-1, 1], ids[3] = 2, 2, 3, 1, -1
    x, weights = torch.randn(tokens, width).to(kernels.activation_dtype), torch.rand(tokens, 2)
    layers = _through_pool(kernels, experts_on(kernels), 3) if pooled else [experts_on(kernels)]
    expected = _REFERENCE.fused_moe(x.float(), Routes(ids, weights), experts_on(_REFERENCE), False)
    x[3] = torch.nan

    def ours(part: slice, invariant: bool, run: list[LocalExperts[Any]] = layers) -> Tensor:
        inputs, *routes = (each[part].to(kernels.device) for each in (x, ids, weights))
        return [kernels.fused_moe(inputs, Routes(*routes), experts, invariant) for experts in run][-1]

    what, few = f"an MoE of {'/'.join(types)} experts", ours(slice(21), True)
    require_close(what, few, expected[:21])
    require_invariant(what, ours(slice(10, 11), True), few[10:11])
    if pooled:  # The last token's expert is missed, and then found in its slot.
        twice = torch.cat([ours(slice(-1, None), True, each) for each in (layers, layers[-1:])])
        require_close(f"{what} in a pool", twice, expected[[-1, -1]])
    require_close(f"{what} in prefill", ours(slice(tokens), False), expected)


def check_shared_expert(kernels: MoEOps[Any], width: int = 1120) -> None:
    total, shared, gate = torch.randn(3, width), torch.randn(3, width), torch.randn(width) * width**-0.5
    x, ours = torch.randn(3, width).to(kernels.activation_dtype), total.to(kernels.device, copy=True)
    kernels.add_shared_expert(ours, shared.to(kernels.device), x.to(kernels.device), gate.to(kernels.device))
    _REFERENCE.add_shared_expert(total, shared, x.float(), gate)
    require_close("the shared expert's gate", ours, total)


def _through_pool(kernels: MoEOps[Any], experts: LocalExperts[Any], layers: int) -> list[LocalExperts[Any]]:
    stored = [kernels.packed(each).view(len(experts.local), -1) for each in (experts.gate, experts.up, experts.down)]
    pool = kernels.new_expert_pool(2 * len(experts.local), sum(each.shape[1] for each in stored), layers)
    return [replace(experts, pooled=pool.add(stored, experts.local, 1)) for _ in range(layers)]


def _typical_norm(stack: QuantTensor) -> Tensor:
    return QuantTensor(stack.format, stack.data[:16], stack.scale).dequantise().norm(dim=1).mean()
