"""Helpers for the checks. A check compares a backend with the reference, on small random inputs of awkward sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

_TOLERANCE = 3e-3  # This is a relative error. Half-precision operands give a fifth of it.


class KernelError(RuntimeError):
    """A kernel gave a wrong result."""


class Check(NamedTuple):
    """A check function, and the sizes that a model needs it to run with."""

    function: Callable[..., None]
    arguments: tuple = ()

    def run(self, kernels: Ops) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.function(kernels, *self.arguments)


def make_batch(spans: list[tuple[int, int, int]], page_table: Tensor, invariant: bool) -> Batch:
    """Return a batch of (slot, start, count) spans, followed by one token and one span of padding."""
    positions: list[int] = []
    slots, ranges = [], []
    for slot, start, count in spans:
        ranges.append((len(positions), count))
        positions += range(start, start + count)
        slots += [slot] * count
    tensors = [torch.tensor(each, dtype=torch.int32) for each in ([*positions, -1], [*slots, 0], [*ranges, (0, 0)])]
    return Batch(tensors[0], tensors[1], tensors[2], page_table, max(count for _, count in ranges), invariant)


def require_close(what: str, ours: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    error = float((ours.cpu().float() - expected.float()).norm() / expected.float().norm())
    if not error < tolerance:
        raise KernelError(f"{what} differs from the reference by a relative error of {error:.2g}")


def require_invariant(what: str, alone: Tensor, batched: Tensor) -> None:
    if not alone.equal(batched):
        raise KernelError(f"{what} depends on the batch, so a drafter could change the output")
