"""Compares a backend's block convolution with the reference."""

import torch

from tandem.kernels.ops.block_conv.interface import BlockConvOps
from tandem.kernels.ops.block_conv.reference import ReferenceBlockConv
from tandem.kernels.ops.check import require_close

_REFERENCE = ReferenceBlockConv()


def check_block_conv(kernels: BlockConvOps, taps: int = 2) -> None:
    base, both = torch.randn(taps, 304), torch.randn(10, 2, taps, 19)
    for dtype in (kernels.activation_dtype, torch.float32):
        x = torch.randn(10, 304).to(dtype)
        ours = kernels.block_conv(x.to(kernels.device), base.to(kernels.device), both.to(kernels.device)[:, 1], 5)
        require_close("the block convolution", ours, _REFERENCE.block_conv(x.float(), base, both[:, 1], 5))
