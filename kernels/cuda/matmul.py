"""Products with quantised matrices: fused for few tokens, through cuBLAS for many."""

import functools
import weakref
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.cuda.layouts import LEAN_LAYOUTS, suits_lean
from tandem.kernels.cuda.packing import Packed, pack_interleaved, pack_stacked
from tandem.kernels.cuda.tilings import Product, Tiling

# Above this many tokens of a prompt, the weights are written out in half precision, unless a timing says otherwise.
FUSED_PREFILL_TOKENS = 64
GATE_RUN = 8

# For up to so many tokens, this tiling; in rising order.
Choices = list[tuple[int, Tiling | None]]


class Matrix:
    """A stack of packed parts. If `interleaved`, the one part alternates runs of gate rows and up rows.

    A gated one's activation is SiLU, unless `gelu`.
    """

    untuned: ClassVar["weakref.WeakSet[Matrix]"] = weakref.WeakSet()

    def __init__(
        self, launch: Launcher, parts: Sequence[Packed], interleaved: bool = False, gelu: bool = False
    ) -> None:
        self.parts, self.interleaved, self.gelu = parts, interleaved, gelu
        self.rows, self.columns = sum(part.rows for part in parts), parts[0].columns
        if self.columns % 8:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {self.columns}")
        self.bytes = sum(part.data.numel() for part in parts)
        self.decode_choices: Choices = []  # all of one `Tiling.order`
        self.prefill_choices: Choices = []
        self.launch = launch
        self.row_peaks: Tensor | None = None  # `w8a8.py` measures them at the first long prefill.
        self._products: dict[Tiling, Product] = {}
        self.untuned.add(self)

    @classmethod
    def stacked(cls, launch: Launcher, parts: Sequence[Blocks]) -> "Matrix":
        return cls(launch, pack_stacked(parts, launch.device))

    @classmethod
    def gated(cls, launch: Launcher, gate: Blocks, up: Blocks, gelu: bool = False) -> "Matrix":
        if gate.rows % GATE_RUN:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {gate.rows}")
        if gate.format != up.format:
            return cls(launch, pack_stacked([gate, up], launch.device), gelu=gelu)
        return cls(launch, [pack_interleaved(gate, up, GATE_RUN, launch.device)], interleaved=True, gelu=gelu)

    def fuses(self, tokens: int) -> bool:
        """Whether a prefill should call `fused_product` rather than `expand`."""
        return tokens <= FUSED_PREFILL_TOKENS or self.prefill_tiling(tokens) is not None

    def fused_product(self, x: Tensor, invariant: bool = True) -> Tensor:
        """In float32; or, if interleaved, the gated activation in half precision."""
        tokens = len(x)
        for_prefill = None if invariant else self.prefill_tiling(tokens)
        return self.product(for_prefill or self.decode_tiling(tokens))(self.launch, x)

    def product(self, tiling: Tiling) -> Product:
        if tiling not in self._products:
            self._products[tiling] = Product(tiling, self.parts, self.interleaved, self.gelu)
        return self._products[tiling]

    def expand(self) -> Tensor:
        """Half precision [rows, columns]."""
        dense = torch.empty(self.rows, self.columns, dtype=torch.float16, device=self.launch.device)
        for part, into in zip(self.parts, dense.split([part.rows for part in self.parts]), strict=True):
            blocks = -(-part.data.shape[0] * part.data.shape[1] // 4)
            kernel = Kernel("expand.cu", f"expand<{part.layout}, 4>", 4)
            self.launch(kernel, (blocks, 1, 1), part.data, into, part.rows, part.columns)
        return dense

    def embed(self, tokens: Tensor, first: int) -> Tensor:
        (part,) = self.parts
        out = torch.empty(len(tokens), self.columns, device=tokens.device)
        kernel = Kernel("expand.cu", f"embed<{part.layout}, 16>", 16)
        self.launch(kernel, (len(tokens), 1, 1), part.data, tokens, out, first, self.rows, self.columns)
        return out

    @property
    def is_tall(self) -> bool:
        return self.rows >= 16 * 8 * self.launch.processors

    @property
    def usual_ring(self) -> Literal["LaneRing", "BulkRing"]:
        return self.launch.rings[-1 if self.launch.capability == (9, 0) else 0]

    @functools.cached_property
    def suits_lean(self) -> bool:
        parts = [part for part in self.parts if part.layout in LEAN_LAYOUTS]
        return bool(parts) and all(suits_lean(part.layout, part.data) for part in parts)

    def decode_tiling(self, tokens: int) -> Tiling:
        return chosen_tiling(self.decode_choices, tokens) or self.usual_tiling(tokens)

    def prefill_tiling(self, tokens: int) -> Tiling | None:
        return chosen_tiling(self.prefill_choices, tokens) if tokens > FUSED_PREFILL_TOKENS else None

    def usual_tiling(self, tokens: int, splits: int | None = None) -> Tiling:
        """From timings on an H100. The warp count must not depend on the token count."""
        warps, octets = splits or (4 if self.is_tall else 8), min(-(-tokens // 8), 4)
        long_rows = not self.is_tall and self.parts[0].data.shape[1] > 3 * warps
        tiles, stages = 1 if octets == 1 else 2, 2 if long_rows or octets > 1 else 1
        tiling = Tiling("split", self.usual_ring, warps, tiles, octets, stages, warps)
        return tiling if self.product(tiling).fits else tiling._replace(stages=1)


def chosen_tiling(choices: Choices, tokens: int) -> Tiling | None:
    return next((tiling for most, tiling in choices if tokens <= most), None)
