"""Brings one process's slices of the parameters onto its device."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.interface import PAGE_TOKENS, Kernels
from tandem.placement.plan import Slice
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.models.header import Parameter

CACHE_TYPES = {"f16": torch.float16, "f32": torch.float32}


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        slices: Mapping[str, Slice],
        kernels: Kernels[Any],
        cache_tokens: int,
        cache_type: str,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        self.kernels = kernels
        self._checkpoint = checkpoint
        self._slices = slices
        self._pages = cache_tokens // PAGE_TOKENS
        self._cache_dtype = CACHE_TYPES[cache_type]
        self._progress = progress
        self._matrices: dict[tuple[Parameter, ...], Any] = {}
        self._weights_read = 0
        self._weights = sum(len(range(*each.rows)) * len(range(*each.columns)) for each in slices.values())

    def rows(self, parameter: Parameter) -> range:
        return range(*self._slices[parameter.name].rows)

    def columns(self, parameter: Parameter) -> range:
        return range(*self._slices[parameter.name].columns)

    def vector(self, parameter: Parameter) -> Tensor:
        before, _ = self._widening(parameter)
        values = self._blocks(parameter).dequantise()[0, before : before + len(self.columns(parameter))]
        return values.to(self.kernels.device, copy=True)

    def matrix(self, *parts: Parameter) -> Any:
        """Asked for twice, as a tied embedding and head are, it is loaded once."""
        if parts not in self._matrices:
            self._matrices[parts] = self.kernels.matrix([self._blocks(part) for part in parts])
        return self._matrices[parts]

    def gated_matrix(self, gate: Parameter, up: Parameter) -> Any:
        return self.kernels.gated_matrix(self._blocks(gate), self._blocks(up))

    def projection(self, parameter: Parameter) -> Callable[[Tensor, bool], Tensor]:
        """A product with a slice of columns. Where that cuts a block, the whole block meets zeros in the input."""
        weight, widening, linear = self.matrix(parameter), self._widening(parameter), self.kernels.linear
        if not any(widening):
            return lambda x, invariant: linear(x, weight, invariant)
        return lambda x, invariant: linear(torch.nn.functional.pad(x, widening), weight, invariant)

    def paged_cache(self, heads: int, size: int) -> Tensor:
        shape = (self._pages, 2, heads, PAGE_TOKENS, size)
        return torch.zeros(shape, dtype=self._cache_dtype, device=self.kernels.device)

    def _widening(self, parameter: Parameter) -> tuple[int, int]:
        columns, block = self.columns(parameter), parameter.format.block
        return columns.start % block, -columns.stop % block

    def _blocks(self, parameter: Parameter) -> Blocks:
        rows, columns = self.rows(parameter), self.columns(parameter)
        before, after = self._widening(parameter)
        widened = (columns.start - before, columns.stop + after)
        data = self._checkpoint.read(parameter.name, (rows.start, rows.stop), widened)
        self._weights_read += len(rows) * len(columns)
        if self._progress:
            self._progress(min(1.0, self._weights_read / self._weights))
        return Blocks(parameter.format, torch.from_numpy(data), self._scale(parameter))

    def _scale(self, parameter: Parameter) -> float:
        if parameter.scale is None:
            return 1.0
        scale: float = self._checkpoint.read(parameter.scale, (0, 1), (0, 1)).view("<f4").item()
        if not math.isfinite(scale):
            raise CheckpointError(f"{self._checkpoint.path} is damaged: {parameter.scale} is {scale}")
        return scale
