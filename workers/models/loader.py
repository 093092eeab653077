"""Brings one process's slices of the parameters onto its device. A slice's runs are joined in their order."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.interface import PAGE_TOKENS, SILU, Activation, Kernels
from tandem.kernels.paged_cache import CACHE_TYPES
from tandem.placement.footprint import Axis
from tandem.placement.plan import Limits, Slice
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.models.header import Parameter, Table
from tandem.workers.models.rings import Rings


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        slices: Mapping[str, Slice],
        kernels: Kernels[Any],
        cache_tokens: int,
        limits: Limits,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.kernels, self.limits = kernels, limits
        self._checkpoint = checkpoint
        self._slices = slices
        self._pages = cache_tokens // PAGE_TOKENS
        self._progress = progress
        self.slot_states: list[Tensor] = []  # [slots, ...]: all that a checkpoint copies of the branches loaded so far
        self.caches: dict[Axis, tuple[Tensor, Rings | None]] = {}  # of the attention branches loaded so far
        self._rings: dict[int, Rings] = {}
        self._matrices: dict[tuple[Parameter, ...], Any] = {}
        self._weights_read = 0
        self._weights = sum(map(_size, slices.values()))

    def rows(self, parameter: Parameter) -> range:
        """Of the first run."""
        return range(*self._slices[parameter.name].rows)

    def columns(self, parameter: Parameter) -> range:
        """Of the first run."""
        return range(*self._slices[parameter.name].columns)

    def vector(self, parameter: Parameter) -> Tensor:
        return self._blocks(parameter).dequantise()[0, self._own_columns(parameter)].to(self.kernels.device)

    def table(self, parameter: Table) -> Tensor:
        return self._blocks(parameter).dequantise().to(self.kernels.device)

    def matrix(self, *parts: Parameter) -> Any:
        """Asked for twice, as a tied embedding and head are, it is loaded once."""
        if parts not in self._matrices:
            self._matrices[parts] = self.kernels.matrix([self._blocks(part) for part in parts])
        return self._matrices[parts]

    def borrow(self, parameter: Parameter, packed: Tensor) -> None:
        """From now on, `matrix` gives the whole matrix over these bytes, which `Kernels.packed` gave."""
        rows, columns = parameter.shape
        unread = torch.empty(rows, parameter.format.row_bytes(columns), dtype=torch.uint8, device="meta")
        like = Blocks(parameter.format, unread, self._scale(parameter))
        self._matrices[parameter,] = self.kernels.matrix_over(packed, like)
        self._slices = {**self._slices, parameter.name: Slice((0, rows), (0, columns))}

    def gated_matrix(self, gate: Parameter, up: Parameter, activation: Activation = SILU) -> Any:
        return self.kernels.gated_matrix(self._blocks(gate), self._blocks(up), activation)

    def unzipped_matrices(self, zipped: Parameter, run: int, *others: Parameter) -> tuple[Any, Any]:
        """`zipped` alternates runs of rows of two matrices. The others are stacked under the first."""
        blocks = self._blocks(zipped)
        pairs = blocks.data.unflatten(0, (-1, 2, run))
        first, second = (dataclasses.replace(blocks, data=each.flatten(0, 1).contiguous()) for each in pairs.unbind(1))
        return self.kernels.matrix([first, *map(self._blocks, others)]), self.kernels.matrix([second])

    def projection(self, parameter: Parameter) -> Callable[[Tensor, bool], Tensor]:
        """A product with a slice of columns. Where that cuts a block, the whole block meets zeros in the input."""
        weight, own, linear = self.matrix(parameter), self._own_columns(parameter), self.kernels.linear
        if own.all():
            return lambda x, invariant: linear(x, weight, invariant)
        width, places = len(own), own.nonzero()[:, 0].to(self.kernels.device)
        return lambda x, invariant: linear(x.new_zeros(len(x), width).index_copy_(1, places, x), weight, invariant)

    def paged_cache(self, heads: int, size: int) -> Tensor:
        return CACHE_TYPES[self.limits.cache_type].zeros(self._pages, heads, size, self.kernels.device)

    def ring_cache(self, heads: int, size: int, pages: int, spare_pages: int) -> tuple[Tensor, Rings]:
        """A cache in which each slot goes round and round so many pages of its own, and the way to address it."""
        slots, device = self.limits.parallel, self.kernels.device
        cache = CACHE_TYPES[self.limits.cache_type].zeros(slots * pages + spare_pages, heads, size, device)
        self.slot_states.append(cache[: slots * pages].unflatten(0, (slots, pages)))
        if pages not in self._rings:
            self._rings[pages] = Rings(slots, pages, self._pages, device)
        return cache, self._rings[pages]

    def _own_columns(self, parameter: Parameter) -> Tensor:
        """For each column that is read, whether it is in the slice rather than only in one of its blocks."""
        runs = self._slices[parameter.name].column_runs
        read = [(torch.arange(*_widened(run, parameter)), run) for run in runs]
        return torch.cat([(columns >= start) & (columns < stop) for columns, (start, stop) in read])

    def _blocks(self, parameter: Parameter) -> Blocks:
        held = self._slices[parameter.name]
        runs = [
            torch.from_numpy(self._checkpoint.read(parameter.name, rows, _widened(columns, parameter)))
            for rows in held.row_runs
            for columns in held.column_runs
        ]
        self._weights_read += _size(held)
        if self._progress:
            self._progress(min(1.0, self._weights_read / self._weights))
        data = runs[0] if len(runs) == 1 else torch.cat(runs, 0 if held.more_rows else 1)
        return Blocks(parameter.format, data, self._scale(parameter))

    def _scale(self, parameter: Parameter) -> float:
        if parameter.scale is None:
            return 1.0
        scale: float = self._checkpoint.read(parameter.scale, (0, 1), (0, 1)).view("<f4").item()
        if not math.isfinite(scale):
            raise CheckpointError(f"{self._checkpoint.path} is damaged: {parameter.scale} is {scale}")
        return scale


def _widened(columns: tuple[int, int], parameter: Parameter) -> tuple[int, int]:
    (start, stop), block = columns, parameter.format.block
    return start - start % block, stop + -stop % block


def _size(held: Slice) -> int:
    return math.prod(sum(stop - start for start, stop in runs) for runs in (held.row_runs, held.column_runs))
