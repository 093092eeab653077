"""Launches `csrc/block_conv.cu`."""

import torch
from torch import Tensor

from tandem.kernels.ops.block_conv.interface import BlockConvOps
from tandem.kernels.runtime.launch import Kernel, Launcher


class CudaBlockConv(BlockConvOps):
    launch: Launcher

    def block_conv(self, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        (tokens, width), (taps, groups), out = x.shape, added.shape[1:], torch.empty_like(x)
        kernel = Kernel("block_conv.cu", f"block_conv<256, {taps}, {int(x.dtype == torch.float16)}>", 8)
        grid = tokens, -(-width // 256), 1
        self.launch(kernel, grid, x, base, added, out, width, width // groups, added.stride(0), block)
        return out
