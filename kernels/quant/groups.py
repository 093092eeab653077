"""Writes the blocks of the group formats, which hold the quantised matrices of safetensors checkpoints."""

import numpy as np

from tandem.kernels.quant.formats import GroupFormat


def write_blocks(
    form: GroupFormat, out: np.ndarray, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None
) -> None:
    """Fill `out`, which is uint8 [rows, bytes per row], with the blocks that `GroupFormat` describes.

    `codes` is uint8 [rows, bytes of codes per row]. `scales` and `zeros` broadcast to [rows, blocks]. Without `zeros`,
    integer codes are symmetric.
    """
    rows, count = len(out), out.shape[1] // form.block_bytes
    blocks = out.view()
    blocks.shape = rows, count, form.block_bytes  # Unlike `reshape`, this never copies.
    blocks[..., form.header_bytes :] = codes.reshape(rows, count, form.block_bytes - form.header_bytes)
    bits = np.atleast_2d(scales).astype("<f4").view("<u4")
    zeros = np.asarray(1 << form.code_bits - 1 if zeros is None else zeros, np.uint8)
    if form.code == "INT4":
        if (zeros > 15).any():
            raise ValueError(f"a 4-bit zero point is {zeros.max()}")
        finite = bits >> 23 & 255 != 255
        bits = np.where(finite, bits + 0x800 & 0xFFFFF000, 0x7FC00000) | zeros.astype("<u4") << 8
    elif form.code == "INT8":
        blocks[..., 0] = zeros
    kept = min(form.header_bytes, 4)
    header = np.ascontiguousarray(bits)[..., None].view(np.uint8)
    blocks[..., form.header_bytes - kept : form.header_bytes] = header[..., -kept:]
