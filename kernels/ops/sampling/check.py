"""Compares a backend's sampling with the reference."""

import torch

from tandem.kernels.batch import to_device
from tandem.kernels.ops.check import KernelError, require_close
from tandem.kernels.ops.sampling.interface import SamplerState, SamplingOps
from tandem.kernels.ops.sampling.reference import ReferenceSampling

_REFERENCE = ReferenceSampling()


def check_sampling(kernels: SamplingOps, vocabulary: int = 3001, positions: int = 2) -> None:
    # The columns are temperature, top-p, min-p, presence, frequency, repetition, top-k, two windows, temperature last.
    rules = [
        (0, 1, 0, 0, 0, 1, 0, 0, 0, 0),
        (0, 1, 0, 0.5, 0.5, 1.3, 0, 0, 0, 0),
        (0, 1, 0, 0.5, 0.5, 1.3, 0, 3, 0, 0),
        (1, 1, 0, 0, 0, 1, 0, 0, 0, 0),
        (3, 1, 0, 0, 0, 1, 5, 0, 0, 0),
        (2, 0.3, 0, 0, 0, 1, 0, 0, 0, 0),
        (2, 1, 0.3, 0, 0, 1, 0, 0, 0, 0),
        (1.5, 0.8, 0.01, -1, 0.3, 0.9, 40, 0, 0, 0),
        (3, 0.9, 0.05, 0.5, 0.2, 1.2, 40, 5, 5, 1),
    ]
    table = torch.tensor(rules)
    integers = torch.randint(-(2**31), 2**31, (len(rules), 7), dtype=torch.int32)
    integers[:, 0], integers[:, 1], integers[:, 4:] = table[:, 6], 10, table[:, 7:]
    state = SamplerState(table[:, :6].contiguous(), integers, torch.randint(8, (len(rules), 20 + positions)).int())
    rows = torch.arange(len(rules) * positions, dtype=torch.int32)
    slots, places = rows % len(rules), 20 + rows // len(rules)
    logits = 2 * torch.randn(len(rows), vocabulary)
    logits[:, :8] += 7
    our_logits, our_slots, our_places = (each.to(kernels.device) for each in (logits, slots, places))
    ours = our_slots, our_places, to_device(state, kernels.device)
    if not kernels.sample(our_logits, *ours).cpu().equal(_REFERENCE.sample(logits, slots, places, state)):
        raise KernelError("sampling draws other tokens than the reference")
    penalised = kernels.apply_penalties(our_logits[:, 3:].contiguous(), 3, *ours)
    expected = _REFERENCE.apply_penalties(logits, 0, slots, places, state)
    require_close("the penalised output", penalised[:, :8], expected[:, 3:11])


def check_top_k(kernels: SamplingOps, count: int = 16, size: int = 3001) -> None:
    logits = torch.randperm(2 * size).view(2, size) / 64 - 9
    ours = kernels.top_k(logits.to(kernels.device), count)
    if not all(each.cpu().equal(right) for each, right in zip(ours, _REFERENCE.top_k(logits, count), strict=True)):
        raise KernelError("top-k differs from the reference")
