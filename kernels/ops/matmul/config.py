"""The configs of the fused GPU matmul, and the launch of each."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tandem.kernels.quant.cuda_layouts import LEAN_LAYOUTS
from tandem.kernels.quant.cuda_packing import Packed
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.runtime.launch import HOPPER_SHARED_BYTES, SHARED_BYTES, Kernel


class MatmulConfig(NamedTuple):
    """A choice of kernel and tile sizes. `csrc/matmul.cu` explains the sizes.

    The kind "split" is in `matmul.cu`, and "staged" and "split_k" are in `matmul_staged.cu`. "wgmma" and "wgmma_k"
    are those two for Hopper, in `matmul_hopper.cu`. "few" and "many" are the MoE kernels for few and many tokens. For
    "many", `stages` counts the chunks that it fetches early.
    """

    kind: Literal["split", "staged", "split_k", "wgmma", "wgmma_k", "few", "many"]
    ring: Literal["LaneRing", "BulkRing"]
    warps: int
    tiles: int
    token_tiles: int
    stages: int
    splits: int = 1  # A row's sum is cut into this many parts. In "split", each warp takes one.
    lean: bool = False  # This selects the cheaper dequantisation of `lean.cuh`.
    ahead: int = 0  # From sm_90 on, a warp prefetches this many pieces into L2. Changing it needs no new kernel.

    @property
    def order(self) -> tuple[int, bool]:
        """The summation order. Configs with the same order give the same bits."""
        return self.splits, self.lean

    @property
    def stores_splits(self) -> bool:
        """Whether each split is written to memory, for a second kernel to add."""
        return self.kind in ("split_k", "wgmma_k")

    def __str__(self) -> str:
        sizes = f"w{self.warps} t{self.tiles} o{self.token_tiles} s{self.stages} k{self.splits}"
        return f"{self.kind} {self.ring[:4].lower()} {sizes}{' lean' * self.lean}{f' a{self.ahead}' * bool(self.ahead)}"


class FusedMatmul:
    """The launch of one config for one matrix. If `gated`, its one part alternates runs of gate rows and up rows."""

    def __init__(self, config: MatmulConfig, parts: Sequence[Packed], gated: bool, gelu: bool = False) -> None:
        self._config, self._gated, self._columns = config, 2 if gated and gelu else gated, parts[0].columns
        self._width = sum(part.rows for part in parts) // (2 if gated else 1)
        self.kernel = self._kernel(parts)
        block_tiles = config.tiles * (1 if config.kind == "split" else config.warps)
        blocks = [-(-len(part.data) // block_tiles) for part in parts]
        # The part with the most bytes in a row has the slowest blocks. They start first, so that they do not end alone.
        slowest = max(range(len(parts)), key=lambda i: parts[i].data.shape[1:].numel())
        self._blocks = sum(blocks)
        self._rest = [sum(blocks[:slowest]), config.ahead, *(each for part in parts for each in (part.data, part.rows))]

    @property
    def fits(self) -> bool:
        if self.kernel.cluster:  # Hopper's kernel takes only whole pieces.
            return self.kernel.shared_bytes <= HOPPER_SHARED_BYTES and self._columns % 256 == 0
        return self.kernel.shared_bytes <= SHARED_BYTES

    def __call__(self, launch: Callable[..., None], x: Tensor) -> Tensor:
        """Return the result in float32. If the matrix is gated, return the activation in float16."""
        config, tokens = self._config, len(x)
        out = x.new_empty(tokens, self._width, dtype=torch.float16 if self._gated else torch.float32)
        token_blocks, sizes = -(-tokens // (8 * config.token_tiles)), (tokens, self._columns, self._width)
        if config.stores_splits:
            splits = out.new_empty(config.splits, out.numel())
            launch(self.kernel, (token_blocks, self._blocks, config.splits), x, splits, *sizes, *self._rest)
            add = Kernel("matmul_staged.cu", f"add_splits<{config.splits}, 256>", 8)
            launch(add, (-(-out.numel() // 256), 1, 1), splits, out, out.numel())
        else:
            launch(self.kernel, (token_blocks, self._blocks, 1), x, out, *sizes, *self._rest)
        return out

    def _kernel(self, parts: Sequence[Packed]) -> Kernel:
        config, hopper = self._config, self._config.kind in ("wgmma", "wgmma_k")
        warp_bytes = config.tiles * config.stages * max(part.data.shape[2] for part in parts)
        chunks = config.token_tiles * max(map(piece_chunks, parts))
        if config.kind == "split":
            file, shape, slot_bytes = "matmul.cu", "Matmul", 0
            warp_bytes = max(warp_bytes, 512 * config.tiles * config.token_tiles)
            rest: tuple[int, ...] = self._gated, self._columns % 256 != 0
        else:
            file, shape, slot_bytes = "matmul_staged.cu", "Staged", 1024 * chunks
            if hopper:
                file, shape, slot_bytes = "matmul_hopper.cu", "HopperStaged", slot_bytes + 1024
            rest = slot_bytes, self._gated, config.splits, config.stores_splits
        sizes = config.warps, config.tiles, config.token_tiles, config.stages, warp_bytes, *rest
        layouts = [f"Lean<{p.layout}>" if config.lean and p.layout in LEAN_LAYOUTS else p.layout for p in parts]
        function = f"matmul<{shape}<{config.ring}, {', '.join(map(str, sizes)).lower()}>, {', '.join(layouts)}>"
        shared_bytes = 2 * slot_bytes + config.warps * (warp_bytes + 8 * config.stages)
        return Kernel(file, function, config.warps, shared_bytes, cluster=int(hopper))


def piece_chunks(part: Packed) -> int:
    return FORMATS[part.layout].storage("cuda").column_multiple // 64
