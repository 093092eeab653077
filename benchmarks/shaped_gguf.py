"""Write a random-weight GGUF with a real model's shapes and quantisation.

Speed and memory are those of the real model; the text is nonsense and the vocabulary is made up.
llama.cpp loads these files too, so both engines can be timed on the same bytes.
"""

import argparse
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).parent))

from shaped.counting import ROUTINGS, counting
from shaped.models import MODELS
from shaped.tensors import QUANTS, Tensor, random_rows, rows_per_piece
from shaped.vocabulary import add_vocabulary


def write(
    model: str,
    path: str | Path,
    quant: str = "q4_k_m",
    layers: int | None = None,
    header_only: bool = False,
    routing: str | None = None,
) -> int:
    """Write the file atomically, and return the size of its weights. The same arguments give the same file.

    With a `routing`, the model counts upward.
    """
    shaped, partial = MODELS[model](QUANTS[quant], layers), Path(f"{path}.{os.getpid()}.partial")
    shaped = counting(shaped, routing) if routing else shaped
    writer = gguf.GGUFWriter(partial, shaped.architecture)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    add |= {str: writer.add_string, list: writer.add_array}
    uint64s = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
    add[np.ndarray] = lambda key, values: writer.add_key_value(key, values.tolist(), *uint64s)
    for key, value in shaped.keys.items():
        add[type(value)](f"{shaped.architecture}.{key}", value)
    if shaped.vocabulary:
        add_vocabulary(writer, shaped.vocabulary)
    size, offsets = 0, []
    for tensor in shaped.tensors:
        stored = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
        writer.add_tensor_info(tensor.name, stored, np.dtype(np.uint8), math.prod(stored), tensor.type)
        offsets.append(size)
        size += writer.ggml_pad(math.prod(stored), writer.data_alignment)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        start = writer.ggml_pad(partial.stat().st_size, writer.data_alignment)
        os.truncate(partial, start + size)
        if not header_only:
            _fill(partial, shaped.tensors, [start + offset for offset in offsets])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return size


def _fill(path: Path, tensors: list[Tensor], offsets: list[int]) -> None:
    """Write the random weights. Each piece is seeded by its offset, so threads may write them in any order."""

    def write_piece(piece: tuple[Tensor, int, int, int]) -> None:
        tensor, top, rows, offset = piece
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(
                tensor.rows(top, rows) if tensor.rows else random_rows(tensor, rows, np.random.default_rng(offset))
            )

    pieces = []
    for tensor, offset in zip(tensors, offsets, strict=True):
        rows, step = math.prod(tensor.shape[:-1]), rows_per_piece(tensor.shape[-1])
        row_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)[-1]
        pieces += [(tensor, row, min(step, rows - row), offset + row * row_bytes) for row in range(0, rows, step)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(write_piece, pieces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=lambda text: Path(text).expanduser())
    parser.add_argument("--quant", type=str.lower, choices=QUANTS, default="q4_k_m", help="DeepSeek is always MXFP4")
    parser.add_argument("--layers", type=int, help="truncate the target; give its drafter the same number")
    parser.add_argument("--header-only", action="store_true", help="a sparse file of full length, for planning")
    parser.add_argument(
        "--counting",
        nargs="?",
        const="realistic",
        choices=ROUTINGS,
        help="greedy decoding gives token i + 1 after i, with this routing",
    )
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        size = write(args.model, args.path, args.quant, args.layers, args.header_only, args.counting)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.exit(1, f"{args.path} cannot be written: {error.strerror or error}\n")
    print(f"{args.path}: {size / 1e9:.2f} GB of weights")


if __name__ == "__main__":
    main()
