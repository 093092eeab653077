"""The launch arguments that the CUDA attention kernels have in common."""

from torch import Tensor

from tandem.kernels.ops.attention.interface import AttentionMask

_NO_WINDOW = 1 << 30
_BLOCKS_PER_SM = 6


def mask_arguments(mask: AttentionMask) -> tuple[int, int, int]:
    return mask.window or _NO_WINDOW, int(mask.causal), mask.first


def split_blocks(splits: int, num_sms: int, others: int) -> int:
    """Return how many blocks share the splits, if the rest of the grid multiplies their number by `others`."""
    return min(splits, -(-_BLOCKS_PER_SM * num_sms // others))


def optional_inputs(*inputs: Tensor | None) -> tuple[str, tuple[Tensor | None, ...]]:
    """Return the template arguments and launch arguments to append. A kernel is compiled without absent inputs."""
    if all(each is None for each in inputs):
        return "", ()
    return "".join(f", {int(each is not None)}" for each in inputs), inputs
