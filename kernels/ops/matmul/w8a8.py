"""The int8 matmul of a long prefill. `csrc/w8a8_quantise.cu` explains the rotation that keeps it accurate.

The weights stay in their own format. Each matmul writes them as int8 into scratch memory first.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tandem.kernels.batch import SHORT_PREFILL_TOKENS
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.ops.matmul.interface import MAX_ROUTER_ROWS
from tandem.kernels.runtime.launch import Kernel, Launcher

_RUN, _TILE = 256, 128
_STAGE_BYTES = 3 * _TILE * _TILE
_MAX_COLUMNS = 8 * 16 * _RUN  # The registers of a block hold one token's inputs.


def suits(weight: CudaMatrix, tokens: int) -> bool:
    """A matrix that could be a router stays exact. It is too small to gain, and a rounding could change a choice."""
    return (
        tokens > SHORT_PREFILL_TOKENS
        and weight.rows > MAX_ROUTER_ROWS
        and not weight.rows % 4
        and weight.columns <= _MAX_COLUMNS
    )


def linear(x: Tensor, weight: CudaMatrix, gated: bool = False) -> Tensor:
    """Return x @ weight.T in float32, or the gated activation of its two halves in float16."""
    return multiply(weight, *quantise_activations(weight.launch, x), quantise_weights(weight, gated), len(x), gated)


def linear_in_blocks(x: Tensor, weight: CudaMatrix, tokens: int) -> Iterator[Tensor]:
    """Integer sums are exact and each token has its own scale, so the blocks have the bits of `linear`."""
    (x_codes, peaks), codes = quantise_activations(weight.launch, x), quantise_weights(weight, False)
    for first in range(0, len(x), tokens):
        rows = slice(first, first + tokens)
        yield multiply(weight, x_codes[rows], peaks[rows], codes, min(tokens, len(x) - first), False)


def quantise_activations(launch: Launcher, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 tiles, and each token's peak."""
    tokens, columns = x.shape
    codes = _tiles(tokens, columns, x.device)
    peaks, warps = torch.empty(len(codes), device=x.device), -(-columns // (16 * _RUN))
    kernel = Kernel("w8a8_quantise.cu", f"quantise_activations<{warps}>", warps, 4 * warps)
    launch(kernel, (tokens, 1, 1), x, codes, peaks, columns)
    return codes, peaks


def quantise_weights(weight: CudaMatrix, gated: bool) -> Tensor:
    """Return the int8 tiles. The first call also measures `weight.row_peaks`."""
    codes = _tiles(weight.rows, weight.columns, weight.launch.device)
    order = "INTERLEAVED" if weight.interleaved else "STACKED" if gated else "PLAIN"

    def each_part(measure: bool) -> None:
        first = 0
        for part in weight.parts:
            kernel = Kernel("w8a8_quantise.cu", f"quantise_weights<{part.layout}, {order}, {int(measure)}, 4>", 4)
            grid = -(-len(part.data) * codes.shape[1] // (4 * _RUN)), 1, 1
            sizes = part.rows, part.columns, first, weight.rows // 2
            weight.launch(kernel, grid, part.data, codes, weight.row_peaks, *sizes)
            first += part.rows

    if weight.row_peaks is None:
        weight.row_peaks = torch.zeros(len(codes), device=codes.device)
        each_part(measure=True)
    each_part(measure=False)
    return codes


def multiply(weight: CudaMatrix, x: Tensor, x_peaks: Tensor, codes: Tensor, tokens: int, gated: bool) -> Tensor:
    launch, width, row_tiles = weight.launch, weight.rows // (1 + gated), len(codes) // (2 * _TILE)
    out = x.new_empty(tokens, width, dtype=torch.float16 if gated else torch.float32)
    epilogue = "FLOAT_OUT" if not gated else "GELU_GATED" if weight.gelu else "SILU_GATED"
    if launch.is_hopper:
        kernel = Kernel("w8a8_hopper.cu", f"w8a8_hopper<{epilogue}>", 12, 4 * _STAGE_BYTES + (10 << 10), cluster=2)
        blocks = min(launch.num_sms // 2 * 2, len(x) // _TILE * row_tiles)
    else:
        kernel = Kernel("w8a8_matmul.cu", f"w8a8_matmul<{epilogue}>", 8, 2 * _STAGE_BYTES)
        blocks = -(-tokens // _TILE) * row_tiles
    sizes = tokens, row_tiles, codes.shape[1] // _TILE, width
    launch(kernel, (blocks, 1, 1), x, x_peaks, codes, weight.row_peaks, out, *sizes)
    return out


def _tiles(rows: int, columns: int, device: torch.device) -> Tensor:
    """The padding rows are never written, and no result that depends on them is stored."""
    return torch.empty(rows + -rows % _RUN, columns + -columns % _RUN, dtype=torch.int8, device=device)
