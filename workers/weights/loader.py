"""Brings one process's slices of the parameters onto its device. A slice's runs are joined in their order."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.attention.kv_cache import CACHE_TYPES
from tandem.kernels.quant.streaming import LazyQuantTensor
from tandem.kernels.quant.tensor import QuantTensor
from tandem.placement.memory.partition import Range
from tandem.placement.schema.footprint import ShardAxis
from tandem.placement.schema.plan import EngineConfig, Slice
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.kv_cache.sliding_window import SlidingWindowCache
from tandem.workers.weights.header import TableSpec, WeightSpec


class WeightLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        slices: Mapping[str, Slice],
        kernels: Kernels[Any],
        cache_tokens: int,
        limits: EngineConfig,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.kernels, self.engine_config = kernels, limits
        self._checkpoint = checkpoint
        self._slices = slices
        self.pages = cache_tokens // PAGE_TOKENS
        self._progress = progress
        self.slot_states: list[Tensor] = []  # [slots, ...]: all that a checkpoint copies of the branches loaded so far
        self.caches: dict[
            ShardAxis, tuple[Tensor, SlidingWindowCache | None]
        ] = {}  # of the attention branches loaded so far
        self._rings: dict[int, SlidingWindowCache] = {}
        self._matrices: dict[tuple[WeightSpec, ...], Any] = {}
        self._weights_read = 0
        self._weights = sum(_length(held.row_ranges) * _length(held.column_ranges) for held in slices.values())

    def rows(self, parameter: WeightSpec) -> range:
        """Of the first run."""
        return range(*self._slices[parameter.name].rows)

    def columns(self, parameter: WeightSpec) -> range:
        """Of the first run."""
        return range(*self._slices[parameter.name].columns)

    def vector(self, parameter: WeightSpec) -> Tensor:
        values = self._blocks(parameter).in_memory().dequantise()
        return values[0, self._own_columns(parameter)].to(self.kernels.device)

    def table(self, parameter: TableSpec) -> Tensor:
        return self._blocks(parameter).in_memory().dequantise().to(self.kernels.device)

    def matrix(self, *parts: WeightSpec) -> Any:
        """Asked for twice, as a tied embedding and head are, it is loaded once."""
        if parts not in self._matrices:
            self._matrices[parts] = self.kernels.matrix([self._blocks(part) for part in parts])
        return self._matrices[parts]

    def borrow(self, parameter: WeightSpec, packed: Tensor) -> None:
        """From now on, `matrix` gives the whole matrix over these bytes, which `Kernels.packed` gave."""
        rows, columns = parameter.shape
        unread = torch.empty(rows, parameter.format.row_bytes(columns), dtype=torch.uint8, device="meta")
        like = QuantTensor(parameter.format, unread, self._scale(parameter))
        self._matrices[parameter,] = self.kernels.matrix_from_packed(packed, like)
        self._slices = {**self._slices, parameter.name: Slice((0, rows), (0, columns))}

    def gated_matrix(self, gate: WeightSpec, up: WeightSpec, activation: Activation = SILU) -> Any:
        return self.kernels.gated_matrix(self._blocks(gate), self._blocks(up), activation)

    def grouped_matrix(self, parameter: WeightSpec, groups: int) -> Any:
        return self.kernels.grouped_matrix(self._blocks(parameter), groups)

    def unzipped_matrices(self, zipped: WeightSpec, run: int, *others: WeightSpec) -> tuple[Any, Any]:
        """`zipped` alternates runs of rows of two matrices. The others are stacked under the first."""
        held = self._slices[zipped.name].row_ranges
        runs = [_within(held, top, top + run) for top in range(0, _length(held), run)]
        first, second = (self._blocks(zipped, [rows for each in runs[side::2] for rows in each]) for side in (0, 1))
        return self.kernels.matrix([first, *map(self._blocks, others)]), self.kernels.matrix([second])

    def projection(self, parameter: WeightSpec) -> Callable[[Tensor, bool], Tensor]:
        """A product with a slice of columns. Where that cuts a block, the whole block meets zeros in the input."""
        weight, own, linear = self.matrix(parameter), self._own_columns(parameter), self.kernels.linear
        if own.all():
            return lambda x, invariant: linear(x, weight, invariant)
        width, places = len(own), own.nonzero()[:, 0].to(self.kernels.device)
        return lambda x, invariant: linear(x.new_zeros(len(x), width).index_copy_(1, places, x), weight, invariant)

    def paged_cache(self, heads: int, size: int) -> Tensor:
        return CACHE_TYPES[self.engine_config.cache_type].zeros(self.pages, heads, size, self.kernels.device)

    def ring_cache(self, heads: int, size: int, pages: int, spare_pages: int) -> tuple[Tensor, SlidingWindowCache]:
        """A cache in which each slot goes round and round so many pages of its own, and the way to address it."""
        slots, device = self.engine_config.parallel, self.kernels.device
        cache = CACHE_TYPES[self.engine_config.cache_type].zeros(slots * pages + spare_pages, heads, size, device)
        self.slot_states.append(cache[: slots * pages].unflatten(0, (slots, pages)))
        if pages not in self._rings:
            self._rings[pages] = SlidingWindowCache(slots, pages, self.pages, device)
        return cache, self._rings[pages]

    def _own_columns(self, parameter: WeightSpec) -> Tensor:
        """For each column that is read, whether it is in the slice rather than only in one of its blocks."""
        runs = self._slices[parameter.name].column_ranges
        read = [(torch.arange(*_widened(run, parameter)), run) for run in runs]
        return torch.cat([(columns >= start) & (columns < stop) for columns, (start, stop) in read])

    def _blocks(self, parameter: WeightSpec, row_ranges: Sequence[Range] | None = None) -> QuantTensor:
        """The slice, or these rows of it. The kernels read it piece by piece."""
        name, held, checkpoint = parameter.name, self._slices[parameter.name], self._checkpoint
        all_rows = held.row_ranges if row_ranges is None else row_ranges
        columns = [_widened(run, parameter) for run in held.column_ranges]

        def fill(top: int, into: Tensor) -> None:
            runs = _within(all_rows, top, top + len(into))
            outs = np.split(into.numpy(), np.cumsum([stop - start for start, stop in runs], dtype=int))
            for rows, out in zip(runs, outs, strict=False):
                if len(columns) == 1:
                    checkpoint.read_into(name, rows, columns[0], out)
                else:
                    np.concatenate([checkpoint.read(name, rows, each) for each in columns], 1, out=out)

        self._weights_read += _length(all_rows) * _length(held.column_ranges)
        if self._progress:
            self._progress(min(1.0, self._weights_read / self._weights))
        return LazyQuantTensor.of(parameter.format, _length(all_rows), _length(columns), fill, self._scale(parameter))

    def _scale(self, parameter: WeightSpec) -> float:
        if parameter.scale is None:
            return 1.0
        scale: float = self._checkpoint.read(parameter.scale, (0, 1), (0, 1)).view("<f4").item()
        if not math.isfinite(scale):
            raise CheckpointError(f"{self._checkpoint.path} is damaged: {parameter.scale} is {scale}")
        return scale


def _widened(columns: tuple[int, int], parameter: WeightSpec) -> tuple[int, int]:
    (start, stop), block = columns, parameter.format.block
    return start - start % block, stop + -stop % block


def _within(runs: Sequence[Range], top: int, bottom: int) -> list[Range]:
    """Of the runs joined end to end, the parts that make up these rows."""
    parts = []
    for start, stop in runs:
        if (low := start + max(top, 0)) < (high := min(start + bottom, stop)):
            parts.append((low, high))
        top, bottom = top - (stop - start), bottom - (stop - start)
    return parts


def _length(runs: Sequence[Range]) -> int:
    return sum(stop - start for start, stop in runs)
