"""Compares a device's operations for a mixture of experts with the reference, as `check.py` does the others."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.check import _REFERENCE, KernelError, _close, _random_blocks, _same
from tandem.kernels.interface import SILU, Activation, Experts, Kernels, Routes


def check_routing(kernels: Kernels[Any], experts: int = 70, chosen: int = 6) -> None:
    """A row of ties, a row far from zero, and padding that holds no numbers."""
    logits, positions = 2 * torch.randn(5, experts), torch.tensor([7, 0, 1, -1, 9], dtype=torch.int32)
    logits[1], logits[2], logits[3] = (logits[1] / 4).round(), logits[2] - 300, torch.nan
    ours = kernels.route(logits.to(kernels.device), chosen, positions.to(kernels.device))
    expected = _REFERENCE.route(logits, chosen, positions)
    if not ours.choices.cpu().equal(expected.choices):
        raise KernelError("routing chooses other experts than the reference")
    _close("the experts' weights", ours.weights, expected.weights)


def check_experts(
    kernels: Kernels[Any], types: tuple[str, str, str], width: int, inner: int, activation: Activation = SILU
) -> None:
    """`types` are the gate's, up's and down's. Of five experts three are held: a popular one, and two rare ones."""
    held, rows = range(1, 4), 200
    shapes = (inner, width), (inner, width), (width, inner)
    stacks = [_random_blocks(name, len(held) * m, n) for name, (m, n) in zip(types, shapes, strict=True)]
    scales = [(0.5 + torch.rand(len(held))) / _typical_norm(stack) for stack in stacks]

    def experts_on(device: Kernels[Any]) -> Experts[Any]:
        gate, up, down = (device.matrix([stack]) for stack in stacks)
        return Experts(held, gate, up, down, activation, *(each.to(device.device) for each in scales))

    choices = torch.tensor([0, 4], dtype=torch.int32).repeat(rows, 1)
    choices[:19, 1], choices[-51:, 0], choices[2:12:2, 0], choices[-1, 1], choices[3] = 2, 2, 3, 1, -1
    x, weights, experts = (
        torch.randn(rows, width).to(kernels.activation_dtype),
        torch.rand(rows, 2),
        experts_on(kernels),
    )
    expected = _REFERENCE.mix_experts(x.float(), Routes(choices, weights), experts_on(_REFERENCE), False)
    x[3] = torch.nan

    def ours(part: slice, invariant: bool) -> Tensor:
        inputs, *routes = (each[part].to(kernels.device) for each in (x, choices, weights))
        return kernels.mix_experts(inputs, Routes(*routes), experts, invariant)

    what, few = f"a mixture of {'/'.join(types)} experts", ours(slice(21), True)
    _close(what, few, expected[:21])
    _same(what, ours(slice(10, 11), True), few[10:11])
    _close(f"{what} in prefill", ours(slice(rows), False), expected)


def check_shared_gate(kernels: Kernels[Any], width: int = 1120) -> None:
    total, term, gate = torch.randn(3, width), torch.randn(3, width), torch.randn(width) * width**-0.5
    x, ours = torch.randn(3, width).to(kernels.activation_dtype), total.to(kernels.device, copy=True)
    kernels.add_gated(ours, term.to(kernels.device), x.to(kernels.device), gate.to(kernels.device))
    _REFERENCE.add_gated(total, term, x.float(), gate)
    _close("the shared expert's gate", ours, total)


def _typical_norm(stack: Blocks) -> Tensor:
    return Blocks(stack.format, stack.data[:16], stack.scale).dequantise().norm(dim=1).mean()
