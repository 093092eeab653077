"""A quantised matrix on a GPU, with the matmul configs that the tuner chose for it."""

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

# A prefill of more tokens than this dequantises the weights for cuBLAS, unless the tuner chose otherwise.
FUSED_PREFILL_TOKENS = 64
GATE_RUN = 8

# Each pair gives the config for up to that many tokens. The counts ascend.
Choices = list[tuple[int, MatmulConfig | None]]


class CudaMatrix:
    """A stack of packed parts. If `interleaved`, the one part alternates runs of gate rows and up rows.

    A gated matrix's activation is GELU if `gelu`, and otherwise SiLU.
    """

    def __init__(
        self, launch: Launcher, parts: Sequence[Packed], interleaved: bool = False, gelu: bool = False
    ) -> None:
        self.parts, self.interleaved, self.gelu = parts, interleaved, gelu
        self.rows, self.columns = sum(part.rows for part in parts), parts[0].columns
        if self.columns % 8:
            raise ValueError(f"the GPU kernels need matrix widths that are multiples of 8, not {self.columns}")
        self.bytes = sum(part.data.numel() for part in parts)
        self.decode_choices: Choices = []  # They all have one `MatmulConfig.order`.
        self.prefill_choices: Choices = []
        self.launch = launch
        self.row_peaks: Tensor | None = None  # `w8a8.py` measures them at the first long prefill.
        self._matmuls: dict[MatmulConfig, FusedMatmul] = {}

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
        """Return whether a prefill should call `fused_matmul` rather than `dequantise`."""
        return tokens <= FUSED_PREFILL_TOKENS or self.prefill_config(tokens) is not None

    def fused_matmul(self, x: Tensor, invariant: bool = True) -> Tensor:
        """Return the result in float32. If the matrix is interleaved, return the gated activation in float16."""
        tokens = len(x)
        for_prefill = None if invariant else self.prefill_config(tokens)
        return self.matmul(for_prefill or self.decode_config(tokens))(self.launch, x)

    def matmul(self, config: MatmulConfig) -> FusedMatmul:
        if config not in self._matmuls:
            self._matmuls[config] = FusedMatmul(config, self.parts, self.interleaved, self.gelu)
        return self._matmuls[config]

    def dequantise(self) -> Tensor:
        """Return the weights as float16 [rows, columns]."""
        dense = torch.empty(self.rows, self.columns, dtype=torch.float16, device=self.launch.device)
        for part, into in zip(self.parts, dense.split([part.rows for part in self.parts]), strict=True):
            blocks = -(-part.data.shape[0] * part.data.shape[1] // 4)
            kernel = Kernel("dequantise.cu", f"dequantise<{part.layout}, 4>", 4)
            self.launch(kernel, (blocks, 1, 1), part.data, into, part.rows, part.columns)
        return dense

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
        """Return the config that timings on an H100 favour. Its warp count must not depend on the token count."""
        warps, token_tiles = splits or (4 if self.is_tall else 8), min(-(-tokens // 8), 4)
        long_rows = not self.is_tall and self.parts[0].data.shape[1] > 3 * warps
        tiles, stages = 1 if token_tiles == 1 else 2, 2 if long_rows or token_tiles > 1 else 1
        config = MatmulConfig("split", self.default_ring, warps, tiles, token_tiles, stages, warps)
        return config if self.matmul(config).fits else config._replace(stages=1)


def chosen_config(choices: Choices, tokens: int) -> MatmulConfig | None:
    return next((config for limit, config in choices if tokens <= limit), None)
