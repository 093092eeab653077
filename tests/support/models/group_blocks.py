"""Random blocks of the group formats, and their values by the formats' definition."""

import numpy as np

from tandem.kernels.quant.formats import GROUP_FORMATS
from tandem.kernels.quant.groups import write_blocks


def e4m3_values(codes: np.ndarray) -> np.ndarray:
    exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    size = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2**-6)
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -size, size)).astype(np.float32)


def group_values(name: str, data: np.ndarray) -> np.ndarray:
    form = GROUP_FORMATS[name]
    header, codes = np.hsplit(data.reshape(-1, form.block_bytes), [form.header_bytes])
    if form.code == "INT4":
        zeros, codes = header[:, :1] & 15, np.stack([codes & 15, codes >> 4], 2).reshape(len(codes), -1)
        header = np.hstack([0 * zeros, header[:, :1] & 0xF0, header[:, 1:]])
    else:
        zeros, header = header[:, :1], header[:, -4:]
    levels = e4m3_values(codes) if form.code == "FP8" else codes.astype(np.float32) - zeros
    return (levels * header.copy().view("<f4")).reshape(*data.shape[:-1], -1)


def random_group_blocks(name: str, rows: int, columns: int, rng: np.random.Generator, spread: float) -> np.ndarray:
    """Codes and zero points take all values. The scales have float16's precision, and vary in size and sign."""
    form, shape = GROUP_FORMATS[name], (rows, columns // GROUP_FORMATS[name].block)
    codes = rng.integers(0, 256, (rows, columns * form.code_bits // 8), np.uint8)
    if form.code == "FP8":
        codes[codes & 127 == 127] = 0
    size = 2.0 ** np.round(np.log2(spread / (6.5 if form.code == "INT4" else 100)))
    scales = size * (rng.integers(512, 1536, shape) / 1024) * rng.choice([-1, 1], shape)
    data = np.empty((rows, form.row_bytes(columns)), np.uint8)
    write_blocks(form, data, codes, scales, rng.integers(0, 1 << form.code_bits, shape))
    return data
