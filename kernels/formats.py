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
    scaled: bool = False  # A file may give such a matrix one more factor, in a tensor named `.scale`.

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes

    def storage(self, kind: DeviceKind) -> Storage:
        bits = 8 * self.block_bytes / self.block
        if kind == "cpu":
            return Storage(1, self.block, bits)
        if self.scaled:  # Each row repeats the factor every 256 columns. NVFP4's blocks have 16 unused bits for it.
            return Storage(CUDA_TILE_ROWS, 256, bits + (self.block == 1) * 16 / 256)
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
        Format("Q2_K", 256, 84),
        Format("Q3_K", 256, 110),
        Format("Q4_K", 256, 144),
        Format("Q5_K", 256, 176),
        Format("Q6_K", 256, 210),
        Format("IQ2_XXS", 256, 66),
        Format("IQ2_XS", 256, 74),
        Format("IQ2_S", 256, 82),
        Format("IQ3_XXS", 256, 98),
        Format("IQ3_S", 256, 110),
        Format("IQ4_XS", 256, 136),
        Format("IQ4_NL", 32, 18),
        Format("MXFP4", 32, 17),
        Format("NVFP4", 64, 36, scaled=True),
        Format("F8_E4M3", 1, 1, scaled=True),
    )
}
