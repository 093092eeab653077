"""The interface of the causal convolution that a block drafter runs along each block of draft tokens."""

from abc import abstractmethod

from torch import Tensor

from tandem.kernels.ops.base import Ops


class BlockConvOps(Ops):
    @abstractmethod
    def block_conv(self, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        """Convolve each `block` consecutive tokens. Tap t multiplies the token t earlier, if that is in the block.

        A token's taps are `base` [taps, channels], plus its own `added` [tokens, taps, groups] for each group of
        channels. The result has the type of x.
        """
