"""Compares a backend's gated activations with the reference."""

import torch

from tandem.kernels.ops.activation.interface import SILU, ActivationOps
from tandem.kernels.ops.activation.reference import ReferenceActivation
from tandem.kernels.ops.check import require_close

_REFERENCE = ReferenceActivation()


def check_act_and_mul(kernels: ActivationOps) -> None:
    both, clamped = 2 * torch.randn(3, 2 * 288), SILU._replace(limit=1.5)
    ours = kernels.act_and_mul(both.to(kernels.device), clamped)
    require_close("the clamped activation", ours, _REFERENCE.act_and_mul(both, clamped))


def check_gelu_gate(kernels: ActivationOps) -> None:
    wide, gates = torch.randn(3, 3 * 264), torch.randn(3, 264) / 4
    gates[0, :2] = torch.tensor([-20, 1])
    ours = kernels.gelu_gate(wide.to(kernels.device)[:, 264:528], gates.to(kernels.device), 8.0)
    require_close("the GELU gate", ours, _REFERENCE.gelu_gate(wide[:, 264:528], gates, 8.0))


def check_sigmoid_gate(kernels: ActivationOps) -> None:
    x, gates = torch.randn(3, 336).to(kernels.activation_dtype), 4 * torch.randn(3, 336)
    gates[0, :2] = torch.tensor([-200, 200])
    ours = kernels.sigmoid_gate(x.to(kernels.device), gates.to(kernels.device))
    require_close("the sigmoid gate", ours, _REFERENCE.sigmoid_gate(x.float(), gates))
