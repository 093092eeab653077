"""The supported weight formats, and the memory that each takes on a device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

DeviceKind = Literal["cpu", "cuda"]
Code = Literal["INT4", "INT8", "FP8"]

CUDA_TILE_ROWS = 16


class Storage(NamedTuple):
    """On a device, a matrix is padded to these multiples and then takes `bits` per weight."""

    row_multiple: int
    column_multiple: int
    bits: float


@dataclass(frozen=True)
class Format:
    """A weight type. Each row is a sequence of blocks, which hold `block` weights in `block_bytes` bytes."""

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


@dataclass(frozen=True, kw_only=True)
class GroupFormat(Format):
    """A type for quantised safetensors. A block is a header, and then the codes of `block` columns in their order.

    INT4: The header is the top three bytes of a float32 scale, with the zero point in place of their lowest four bits.
        That holds any float16 or bfloat16. A byte has two unsigned codes, the first in its low nibble.
    INT8: The header is a byte of zero point and a float32 scale. The codes are unsigned.
    FP8: The header is a float32 scale. The codes are E4M3 floats, and there is no zero point.

    A weight is (code - zero point) * scale, and numbers are little-endian. A scale that covers more than a block, such
    as a row's or a tile's, is repeated in each of its blocks. So any slice of whole blocks carries its own scales.
    """

    code: Code
    code_bits: int
    header_bytes: int

    def storage(self, kind: DeviceKind) -> Storage:
        if kind == "cpu":
            return super().storage(kind)
        header_bits = 16 + (0 if self.code == "FP8" else self.code_bits)  # The scale is narrowed to float16.
        return Storage(CUDA_TILE_ROWS, 1024 // self.code_bits, self.code_bits + header_bits / self.block)


def _with_groups(code: Code, code_bits: int, header_bytes: int, *blocks: int) -> dict[str, GroupFormat]:
    sizes = {f"{code}_G{block}": (block, header_bytes + block * code_bits // 8) for block in blocks}
    return {
        name: GroupFormat(name, *size, code=code, code_bits=code_bits, header_bytes=header_bytes)
        for name, size in sizes.items()
    }


def _from_gguf(names: str, scaled: bool = False) -> dict[str, Format]:
    return {name: Format(name, *GGML_QUANT_SIZES[GGMLQuantizationType[name]], scaled) for name in names.split()}


GGUF_FORMATS = _from_gguf("F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K")
GGUF_FORMATS |= _from_gguf("IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS IQ4_NL MXFP4")
GGUF_FORMATS |= {"Q2_0": Format("Q2_0", 64, 18)}  # It is newer than the gguf package, like F8_E4M3.
GGUF_FORMATS |= _from_gguf("NVFP4", scaled=True) | {"F8_E4M3": Format("F8_E4M3", 1, 1, scaled=True)}
GROUP_FORMATS = _with_groups("INT4", 4, 3, 32, 64, 128)
GROUP_FORMATS |= _with_groups("INT8", 8, 5, 32, 128) | _with_groups("FP8", 8, 4, 32, 128)
FORMATS: dict[str, Format] = GGUF_FORMATS | GROUP_FORMATS


def group_format(code: Code, group: int) -> GroupFormat | None:
    """Return the smallest format for codes that share a scale in runs of `group` columns, if there is one."""
    fitting = [form for form in GROUP_FORMATS.values() if form.code == code and group % form.block == 0]
    return max(fitting, key=lambda form: form.block, default=None)
