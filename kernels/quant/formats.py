"""The supported weight formats, and the memory that each takes on a device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

DeviceKind = Literal["cpu", "cuda"]

CUDA_TILE_ROWS = 16


class Storage(NamedTuple):
    """On a device, a matrix is padded to these multiples and then takes `bits` per weight."""

    row_multiple: int
    column_multiple: int
    bits: float


@dataclass(frozen=True)
class Format:
    """A GGUF tensor type. Each row is a sequence of blocks, which hold `block` weights in `block_bytes` bytes."""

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
        if self.block == 1:  # Tensor cores take float16, so wider floats are narrowed at load.
            return Storage(CUDA_TILE_ROWS, 64, 16)
        return Storage(CUDA_TILE_ROWS, max(self.block, 128), bits)


def _from_gguf(names: str, scaled: bool = False) -> dict[str, Format]:
    return {name: Format(name, *GGML_QUANT_SIZES[GGMLQuantizationType[name]], scaled) for name in names.split()}


FORMATS = _from_gguf("F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K")
FORMATS |= _from_gguf("IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS IQ4_NL MXFP4")
FORMATS |= _from_gguf("NVFP4", scaled=True) | {"F8_E4M3": Format("F8_E4M3", 1, 1, scaled=True)}
