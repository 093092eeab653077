"""The weight types that the kernels serve, and the room each takes on a device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

DeviceKind = Literal["cpu", "cuda"]

CUDA_TILE_ROWS = 16


class Storage(NamedTuple):
    """A matrix on a device is padded to these multiples and then takes `bits` a weight."""

    row_multiple: int
    column_multiple: int
    bits: float


@dataclass(frozen=True)
class Format:
    """A GGUF tensor type: each row is a run of blocks of `block` weights."""

    name: str
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes

    def storage(self, kind: DeviceKind) -> Storage:
        bits = 8 * self.block_bytes / self.block
        if kind == "cpu":
            return Storage(1, self.block, bits)
        if self.block == 1:  # Tensor cores take half precision, so wider floats are narrowed at load.
            return Storage(CUDA_TILE_ROWS, 64, 16)
        return Storage(CUDA_TILE_ROWS, max(self.block, 128), bits)


FORMATS = {
    each.name: each
    for each in (
        Format("F32", 1, 4),
        Format("F16", 1, 2),
        Format("BF16", 1, 2),
        Format("Q4_0", 32, 18),
        Format("Q4_1", 32, 20),
        Format("Q5_0", 32, 22),
        Format("Q5_1", 32, 24),
        Format("Q8_0", 32, 34),
        Format("Q4_K", 256, 144),
        Format("Q5_K", 256, 176),
        Format("Q6_K", 256, 210),
    )
}
