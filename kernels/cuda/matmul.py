"""Products with quantised matrices: fused for few tokens, through cuBLAS for many."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.cuda.packing import Packed, pack_interleaved, pack_stacked

# Above this many tokens of a prompt, writing the weights out in half precision costs less than it saves.
FUSED_PREFILL_TOKENS = 64
GATE_RUN = 8

_SHARED_BYTES = 98 << 10  # what every supported card gives a block, less room for barriers


class Tiling(NamedTuple):
    """See `src/matmul.cu`."""

    warps: int
    tiles: int
    octets: int
    stages: int


class Matrix:
    """A stack of packed parts. If `interleaved`, the one part alternates runs of gate rows and up rows."""

    def __init__(self, launch: Launcher, parts: Sequence[Packed], interleaved: bool = False) -> None:
        self.parts, self.interleaved = parts, interleaved
        self.rows, self.columns = sum(part.rows for part in parts), parts[0].columns
        if self.columns % 8:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {self.columns}")
        self._launch = launch
        self._stack = [each for part in parts for each in (part.data, part.rows)]
        self._piece_bytes = max(part.data.shape[2] for part in parts)
        self._kernels: dict[int, tuple[Kernel, int]] = {}

    @classmethod
    def stacked(cls, launch: Launcher, parts: Sequence[Blocks]) -> "Matrix":
        return cls(launch, pack_stacked(parts, launch.device))

    @classmethod
    def gated(cls, launch: Launcher, gate: Blocks, up: Blocks) -> "Matrix":
        if gate.rows % GATE_RUN:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {gate.rows}")
        if gate.format != up.format:
            return cls.stacked(launch, [gate, up])
        return cls(launch, [pack_interleaved(gate, up, GATE_RUN, launch.device)], interleaved=True)

    def fused_product(self, x: Tensor) -> Tensor:
        """In float32; or, if interleaved, the gated activation in half precision."""
        tokens = len(x)
        octets = min(-(-tokens // 8), 4)
        if octets not in self._kernels:
            self._kernels[octets] = self._kernel(self._tiling(octets))
        kernel, blocks = self._kernels[octets]
        width, dtype = (self.rows // 2, torch.float16) if self.interleaved else (self.rows, torch.float32)
        out = torch.empty(tokens, width, dtype=dtype, device=x.device)
        self._launch(kernel, (-(-tokens // (8 * octets)), blocks, 1), x, out, tokens, self.columns, width, *self._stack)
        return out

    def expand(self) -> Tensor:
        """Half precision [rows, columns]."""
        dense = torch.empty(self.rows, self.columns, dtype=torch.float16, device=self._launch.device)
        for part, into in zip(self.parts, dense.split([part.rows for part in self.parts]), strict=True):
            blocks = -(-part.data.shape[0] * part.data.shape[1] // 4)
            kernel = Kernel("expand.cu", f"expand<{part.layout}, 4>", 4)
            self._launch(kernel, (blocks, 1, 1), part.data, into, part.rows, part.columns)
        return dense

    def embed(self, tokens: Tensor, first: int) -> Tensor:
        (part,) = self.parts
        out = torch.empty(len(tokens), self.columns, device=tokens.device)
        kernel = Kernel("expand.cu", f"embed<{part.layout}, 16>", 16)
        self._launch(kernel, (len(tokens), 1, 1), part.data, tokens, out, first, self.rows, self.columns)
        return out

    @property
    def _ring(self) -> str:
        return "BulkRing" if self._launch.capability == (9, 0) else "LaneRing"

    def _tiling(self, octets: int) -> Tiling:
        """From timings on an H100. The warp count must not depend on the token count."""
        tall = self.rows >= 16 * 8 * self._launch.processors
        warps, tiles = 4 if tall else 8, 1 if octets == 1 else 2
        long_rows = not tall and self.parts[0].data.shape[1] > 3 * warps
        fits = warps * tiles * 2 * self._piece_bytes < _SHARED_BYTES
        return Tiling(warps, tiles, octets, 2 if fits and (long_rows or octets > 1) else 1)

    def _kernel(self, tiling: Tiling) -> tuple[Kernel, int]:
        warp_bytes = tiling.tiles * max(tiling.stages * self._piece_bytes, 512 * tiling.octets)
        ragged = self.columns % 256 != 0
        shape = ", ".join(str(each).lower() for each in (*tiling, warp_bytes, self.interleaved, ragged))
        function = f"matmul<Matmul<{self._ring}, {shape}>, {', '.join(part.layout for part in self.parts)}>"
        blocks = sum(-(-len(part.data) // tiling.tiles) for part in self.parts)
        return Kernel("matmul.cu", function, tiling.warps, tiling.warps * (warp_bytes + 8 * tiling.stages)), blocks
