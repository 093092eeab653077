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
from tandem.kernels.ops.moe.interface import LocalExperts, MoEOps, Routes, ScoredRouting
from tandem.kernels.ops.moe.reference import ReferenceMoE
from tandem.kernels.quant.tensor import QuantTensor

_REFERENCE = ReferenceMoE()


def check_routing(kernels: MoEOps[Any], experts: int = 70, chosen: int = 6) -> None:
    """A row of ties, a row far from zero, and padding that holds no numbers."""
    logits, positions = 2 * torch.randn(5, experts), torch.tensor([7, 0, 1, -1, 9], dtype=torch.int32)
    logits[1], logits[2], logits[3] = (logits[1] / 4).round(), logits[2] - 300, torch.nan
    ours = kernels.topk_softmax(logits.to(kernels.device), chosen, positions.to(kernels.device))
    expected = _REFERENCE.topk_softmax(logits, chosen, positions)
    if not ours.choices.cpu().equal(expected.choices):
        raise KernelError("routing chooses other experts than the reference")
    require_close("the experts' weights", ours.weights, expected.weights)


def check_scored_routing(kernels: Any, experts: int = 70, chosen: int = 6) -> None:
    """A row of ties, rows far from zero, and padding that holds no numbers. Then a limited activation."""
    logits, biases = 2 * torch.randn(5, experts), (torch.randn(experts) * 2).round() / 4
    logits[1], logits[2], logits[3], logits[4] = 0, logits[2] + 100, logits[3] - 10, torch.nan
    batch = make_batch([(0, 3, 4)], torch.zeros(1, 1, dtype=torch.int32), True)
    batch = replace(batch, tokens=torch.tensor([8, 0, 3, 8, 0], dtype=torch.int32))
    table = torch.rand(9, experts).argsort()[:, :chosen].int()
    for scoring in ScoredRouting(chosen, 1.5, biases=biases), ScoredRouting(chosen, 1.5, table=table):
        device = kernels.device
        ours = kernels.topk_sqrt_softplus(logits.to(device), to_device(scoring, device), to_device(batch, device))
        expected = _REFERENCE.topk_sqrt_softplus(logits, scoring, batch)
        if not ours.choices.cpu().equal(expected.choices):
            raise KernelError("routing by scores chooses other experts than the reference")
        require_close("the experts' weights", ours.weights, expected.weights)
    check_act_and_mul(kernels)


def check_fused_moe(
    kernels: MoEOps[Any], types: tuple[str, str, str], width: int, inner: int, activation: Activation = SILU
) -> None:
    """`types` are the gate's, up's and down's. Of five experts three are held: a popular one, and two rare ones."""
    held, rows = range(1, 4), 200
    shapes = (inner, width), (inner, width), (width, inner)
    stacks = [random_weight(name, len(held) * m, n) for name, (m, n) in zip(types, shapes, strict=True)]
    scales = [(0.5 + torch.rand(len(held))) / _typical_norm(stack) for stack in stacks]

    def experts_on(device: MoEOps[Any]) -> LocalExperts[Any]:
        gate, up, down = (device.matrix([stack]) for stack in stacks)
        return LocalExperts(held, gate, up, down, activation, *(each.to(device.device) for each in scales))

    choices = torch.tensor([0, 4], dtype=torch.int32).repeat(rows, 1)
    choices[:19, 1], choices[-51:, 0], choices[2:12:2, 0], choices[-1, 1], choices[3] = 2, 2, 3, 1, -1
    x, weights, experts = (
        torch.randn(rows, width).to(kernels.activation_dtype),
        torch.rand(rows, 2),
        experts_on(kernels),
    )
    expected = _REFERENCE.fused_moe(x.float(), Routes(choices, weights), experts_on(_REFERENCE), False)
    x[3] = torch.nan

    def ours(part: slice, invariant: bool) -> Tensor:
        inputs, *routes = (each[part].to(kernels.device) for each in (x, choices, weights))
        return kernels.fused_moe(inputs, Routes(*routes), experts, invariant)

    what, few = f"a mixture of {'/'.join(types)} experts", ours(slice(21), True)
    require_close(what, few, expected[:21])
    require_invariant(what, ours(slice(10, 11), True), few[10:11])
    require_close(f"{what} in prefill", ours(slice(rows), False), expected)


def check_shared_expert(kernels: MoEOps[Any], width: int = 1120) -> None:
    total, term, gate = torch.randn(3, width), torch.randn(3, width), torch.randn(width) * width**-0.5
    x, ours = torch.randn(3, width).to(kernels.activation_dtype), total.to(kernels.device, copy=True)
    kernels.add_shared_expert(ours, term.to(kernels.device), x.to(kernels.device), gate.to(kernels.device))
    _REFERENCE.add_shared_expert(total, term, x.float(), gate)
    require_close("the shared expert's gate", ours, total)


def _typical_norm(stack: QuantTensor) -> Tensor:
    return QuantTensor(stack.format, stack.data[:16], stack.scale).dequantise().norm(dim=1).mean()
