"""Write a random-weight safetensors folder with a real model's shapes and quantisation.

Speed and memory are those of the real model; the text is nonsense and the vocabulary is made up.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))

from shaped.folder_models import MODELS, SCHEMES
from shaped.folder_tensors import Tensor
from shaped.vocabulary import save_tokenizer

_PART_BYTES = 5 * 10**9
_PIECE_BYTES = 4 << 20  # A piece of this size stays in a core's cache between passes.

_Piece = tuple[Path, Tensor, int, int]  # The numbers are an offset in the file, and a size.


def write(model: str, folder: Path, quant: str = "bf16", layers: int | None = None, header_only: bool = False) -> int:
    """Write the folder, config.json last, and return the size of its weights. It is the same each time."""
    shaped = MODELS[model](SCHEMES[quant], layers)
    folder.mkdir(parents=True, exist_ok=True)
    parts, size = [list[Tensor]()], 0
    for tensor in shaped.tensors:
        if size > len(parts) * _PART_BYTES:
            parts.append([])
        parts[-1].append(tensor)
        size += tensor.bytes
    names = [f"model-{number:05}-of-{len(parts):05}.safetensors" for number in range(1, len(parts) + 1)]
    pieces = [piece for name, part in zip(names, parts, strict=True) for piece in _write_header(folder / name, part)]
    if not header_only:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(_write_piece, pieces, range(len(pieces))))
    weight_map = {tensor.name: name for name, part in zip(names, parts, strict=True) for tensor in part}
    index = dict(metadata=dict(total_size=size), weight_map=weight_map)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if shaped.vocabulary:
        save_tokenizer(folder, shaped.vocabulary, shaped.markers)
    (folder / "config.json").write_text(json.dumps(shaped.config | dict(dtype="bfloat16"), indent=2))
    return size


def _write_header(path: Path, tensors: list[Tensor]) -> list[_Piece]:
    """Write a sparse file of full length, and return the pieces that are left to write."""
    header, size = {}, 0
    for tensor in tensors:
        header[tensor.name] = dict(dtype=tensor.type, shape=tensor.shape, data_offsets=[size, size + tensor.bytes])
        size += tensor.bytes
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    text += b" " * (-len(text) % 8)
    start = path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, start + size)
    return [
        (path, tensor, start + header[tensor.name]["data_offsets"][0] + at, min(_PIECE_BYTES, tensor.bytes - at))
        for tensor in tensors
        for at in range(0, tensor.bytes, _PIECE_BYTES)
    ]


def _write_piece(piece: _Piece, seed: int) -> None:
    path, tensor, offset, size = piece
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(tensor.fill(np.random.default_rng(seed), size).view(np.uint8)[:size])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=lambda text: Path(text).expanduser())
    parser.add_argument("--quant", type=str.lower, choices=SCHEMES, default="bf16", help="Gemma is always bf16")
    parser.add_argument("--layers", type=int, help="truncate the target; give its drafter the same number")
    parser.add_argument("--header-only", action="store_true", help="sparse files of full length, for planning")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    if args.quant != "bf16" and args.model.startswith("gemma"):
        parser.error("Gemma is always bf16")
    try:
        size = write(args.model, args.folder, args.quant, args.layers, args.header_only)
    except OSError as error:
        parser.exit(1, f"{args.folder} cannot be written: {error.strerror or error}\n")
    print(f"{args.folder}: {size / 1e9:.2f} GB of weights")


if __name__ == "__main__":
    main()
