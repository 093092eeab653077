"""The block convolution in plain torch. The CPU backend runs this too."""

from torch import Tensor

from tandem.kernels.ops.block_conv.interface import BlockConvOps


class ReferenceBlockConv(BlockConvOps):
    def block_conv(self, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        taps, groups = added.shape[1:]
        weights = (base.view(taps, groups, -1) + added[..., None]).flatten(-2).unflatten(0, (-1, block))
        blocks = x.unflatten(0, (-1, block))
        out = weights[:, :, 0] * blocks
        for tap in range(1, min(block, taps)):
            out[:, tap:].addcmul_(weights[:, tap:, tap], blocks[:, :-tap])
        return out.flatten(0, 1).to(x.dtype).contiguous()
