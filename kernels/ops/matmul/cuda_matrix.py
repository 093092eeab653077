"""Products with quantised matrices: fused for few tokens, through cuBLAS for many."""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tandem.kernels.ops.matmul.config import FusedMatmul, MatmulConfig
from tandem.kernels.quant.cuda_layouts import LEAN_LAYOUTS, suits_lean
from tandem.kernels.quant.cuda_packing import Packed, pack_interleaved, pack_stacked
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Kernel, Launcher

# Above this many tokens of a prompt, the weights are written out in half precision, unless a timing says otherwise.
FUSED_PREFILL_TOKENS = 64
GATE_RUN = 8

# For up to so many tokens, this config; in rising order.
Choices = list[tuple[int, MatmulConfig | None]]


class CudaMatrix:
    """A stack of packed parts. If `interleaved`, the one part alternates runs of gate rows and up rows.

    A gated one's activation is SiLU, unless `gelu`.
    """

    def __init__(
        self, launch: Launcher, parts: Sequence[Packed], interleaved: bool = False, gelu: bool = False
    ) -> None:
        self.parts, self.interleaved, self.gelu = parts, interleaved, gelu
        self.rows, self.columns = sum(part.rows for part in parts), parts[0].columns
        if self.columns % 8:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {self.columns}")
        self.bytes = sum(part.data.numel() for part in parts)
        self.decode_choices: Choices = []  # all of one `MatmulConfig.order`
        self.prefill_choices: Choices = []
        self.launch = launch
        self.row_peaks: Tensor | None = None  # `w8a8.py` measures them at the first long prefill.
        self._products: dict[MatmulConfig, FusedMatmul] = {}

    @classmethod
    def stacked(cls, launch: Launcher, parts: Sequence[QuantTensor]) -> "CudaMatrix":
        return cls(launch, pack_stacked(parts, launch.device))

    @classmethod
    def gated(cls, launch: Launcher, gate: QuantTensor, up: QuantTensor, gelu: bool = False) -> "CudaMatrix":
        if gate.rows % GATE_RUN:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {gate.rows}")
        if gate.format != up.format:
            return cls(launch, pack_stacked([gate, up], launch.device), gelu=gelu)
        return cls(launch, [pack_interleaved(gate, up, GATE_RUN, launch.device)], interleaved=True, gelu=gelu)

    def fuses(self, tokens: int) -> bool:
        """Whether a prefill should call `fused_matmul` rather than `dequantise`."""
        return tokens <= FUSED_PREFILL_TOKENS or self.prefill_config(tokens) is not None

    def fused_matmul(self, x: Tensor, invariant: bool = True) -> Tensor:
        """In float32; or, if interleaved, the gated activation in half precision."""
        tokens = len(x)
        for_prefill = None if invariant else self.prefill_config(tokens)
        return self.product(for_prefill or self.decode_config(tokens))(self.launch, x)

    def product(self, config: MatmulConfig) -> FusedMatmul:
        if config not in self._products:
            self._products[config] = FusedMatmul(config, self.parts, self.interleaved, self.gelu)
        return self._products[config]

    def dequantise(self) -> Tensor:
        """Half precision [rows, columns]."""
        dense = torch.empty(self.rows, self.columns, dtype=torch.float16, device=self.launch.device)
        for part, into in zip(self.parts, dense.split([part.rows for part in self.parts]), strict=True):
            blocks = -(-part.data.shape[0] * part.data.shape[1] // 4)
            kernel = Kernel("dequantise.cu", f"dequantise<{part.layout}, 4>", 4)
            self.launch(kernel, (blocks, 1, 1), part.data, into, part.rows, part.columns)
        return dense

    def embed(self, tokens: Tensor, first: int) -> Tensor:
        (part,) = self.parts
        out = torch.empty(len(tokens), self.columns, device=tokens.device)
        kernel = Kernel("dequantise.cu", f"embed<{part.layout}, 16>", 16)
        self.launch(kernel, (len(tokens), 1, 1), part.data, tokens, out, first, self.rows, self.columns)
        return out

    @property
    def is_tall(self) -> bool:
        return self.rows >= 16 * 8 * self.launch.num_sms

    @property
    def default_ring(self) -> Literal["LaneRing", "BulkRing"]:
        return self.launch.rings[-1 if self.launch.capability == (9, 0) else 0]

    @functools.cached_property
    def suits_lean(self) -> bool:
        parts = [part for part in self.parts if part.layout in LEAN_LAYOUTS]
        return bool(parts) and all(suits_lean(part.layout, part.data) for part in parts)

    def decode_config(self, tokens: int) -> MatmulConfig:
        return chosen_config(self.decode_choices, tokens) or self.default_config(tokens)

    def prefill_config(self, tokens: int) -> MatmulConfig | None:
        return chosen_config(self.prefill_choices, tokens) if tokens > FUSED_PREFILL_TOKENS else None

    def default_config(self, tokens: int, splits: int | None = None) -> MatmulConfig:
        """From timings on an H100. The warp count must not depend on the token count."""
        warps, octets = splits or (4 if self.is_tall else 8), min(-(-tokens // 8), 4)
        long_rows = not self.is_tall and self.parts[0].data.shape[1] > 3 * warps
        tiles, stages = 1 if octets == 1 else 2, 2 if long_rows or octets > 1 else 1
        config = MatmulConfig("split", self.default_ring, warps, tiles, octets, stages, warps)
        return config if self.product(config).fits else config._replace(stages=1)


def chosen_config(choices: Choices, tokens: int) -> MatmulConfig | None:
    return next((config for most, config in choices if tokens <= most), None)
