"""A loader for slices of several runs, and for state that is kept by slot."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.interface import Kernels
from tandem.placement.plan import Limits, Slice
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader


class Table(Parameter):
    """A matrix that no product reads. Like a vector, it is widened to float32 at load."""


class RankLoader(Loader):
    """Runs are joined in their order. `rows` and `columns` give the first."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        slices: Mapping[str, Slice],
        kernels: Kernels[Any],
        cache_tokens: int,
        limits: Limits,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        super().__init__(checkpoint, slices, kernels, cache_tokens, limits.cache_type, progress)
        self.limits = limits

    def vector(self, parameter: Parameter) -> Tensor:
        return torch.cat([super().vector(parameter), *(run.vector(parameter) for run in self._later_runs(parameter))])

    def table(self, parameter: Table) -> Tensor:
        return self._joined(parameter).dequantise().to(self.kernels.device, copy=True)

    def matrix(self, *parts: Parameter) -> Any:
        if any(self._later_runs(part) for part in parts):
            return self.kernels.matrix([self._joined(part) for part in parts])
        return super().matrix(*parts)

    def unzipped_matrices(self, zipped: Parameter, run: int, *others: Parameter) -> tuple[Any, Any]:
        """`zipped` alternates runs of rows of two matrices. The others are stacked under the first."""
        blocks = self._joined(zipped)
        pairs = blocks.data.unflatten(0, (-1, 2, run))
        first, second = (dataclasses.replace(blocks, data=each.flatten(0, 1).contiguous()) for each in pairs.unbind(1))
        return self.kernels.matrix([first, *map(self._joined, others)]), self.kernels.matrix([second])

    def projection(self, parameter: Parameter) -> Callable[[Tensor, bool], Tensor]:
        if not (later := self._later_runs(parameter)):
            return super().projection(parameter)
        weight, linear = self.matrix(parameter), self.kernels.linear
        held: list[bool] = []  # for each column of the widened runs
        for run in (self, *later):
            before, after = run._widening(parameter)
            held += [False] * before + [True] * len(run.columns(parameter)) + [False] * after
        if all(held):
            return lambda x, invariant: linear(x, weight, invariant)
        places = torch.tensor(held).nonzero()[:, 0].to(self.kernels.device)
        return lambda x, invariant: linear(x.new_zeros(len(x), len(held)).index_copy_(1, places, x), weight, invariant)

    def _later_runs(self, parameter: Parameter) -> list[Loader]:
        """For each, a loader that has it alone."""
        held = self._slices[parameter.name]
        runs = [Slice(rows, columns) for rows in held.row_runs for columns in held.column_runs][1:]
        return [
            Loader(self._checkpoint, {parameter.name: run}, self.kernels, 0, self.limits.cache_type) for run in runs
        ]

    def _joined(self, parameter: Parameter) -> Blocks:
        first, *later = (run._blocks(parameter) for run in (self, *self._later_runs(parameter)))
        if not later:
            return first
        along = 0 if self._slices[parameter.name].more_rows else 1
        return dataclasses.replace(first, data=torch.cat([each.data for each in (first, *later)], along))
