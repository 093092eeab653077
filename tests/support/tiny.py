"""Tiny random models in files made by others, and random quantised blocks."""

import atexit
import functools
import hashlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from support import llama_cpp
from support.cache import cached

FAMILIES = ("llama", "qwen2", "qwen3")

_MAKER = Path(__file__).with_name("tiny_maker.py")

# Where each block keeps its half-precision factors: the scale, then any offset.
_HALVES_AT = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q8_0": (0,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


@dataclass(frozen=True)
class Case:
    """transformers' greedy continuation of a prompt, never near a tie, with the five best candidates at each step."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[list[int]]
    top_logprobs: list[list[float]]


@dataclass(frozen=True)
class TinyModel:
    gguf: Path  # F32, from llama.cpp's converter
    hf: Path
    cases: tuple[Case, ...]  # prompts of 3, 17, 120 and 300 tokens


def tiny_model(family: str, variant: int = 0, seed: int = 0) -> TinyModel:
    """Variants 0 and 1 have widths that K-quants fit; higher ones are narrow. Odd ones tie their embeddings.

    All share one vocabulary of 512 tokens. The files are shared too: copy them before changing them.
    """
    name = f"tiny-{_digest(_MAKER)}/{family}-{variant}-{seed}"
    folder = cached(name, lambda folder: _order(family, variant, seed, str(folder)))
    cases = json.loads((folder / "cases.json").read_text())
    return TinyModel(folder / "model.gguf", folder / "hf", tuple(Case(**case) for case in cases))


def quantised(model: TinyModel, types: Sequence[str]) -> Path:
    """A copy whose matrices take these types in turn, passing over those that a row's length does not fit.

    The gguf package cannot make K-quants, so such a matrix holds random blocks of the original's spread:
    take expected values from the copy's own dequantised weights.
    """

    def make(folder: Path) -> None:
        reader, turns = gguf.GGUFReader(model.gguf), itertools.cycle(types)
        writer = gguf.GGUFWriter(folder / "model.gguf", reader.fields["general.architecture"].contents())
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(key, field.contents(), *field.types)
        for seed, tensor in enumerate(reader.tensors):
            if tensor.data.ndim == 1:
                writer.add_tensor(tensor.name, tensor.data)
                continue
            candidates = (GGMLQuantizationType[name] for name in itertools.islice(turns, len(types)))
            kind = next((each for each in candidates if tensor.data.shape[1] % _block(each) == 0), None)
            if kind is None:
                raise ValueError(f"none of {types} fits the {tensor.data.shape[1]} columns of {tensor.name}")
            try:
                data = gguf.quantize(tensor.data, kind)
            except NotImplementedError:
                data = random_blocks(kind.name, *tensor.data.shape, seed, spread=float(tensor.data.std()))
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    name = "-".join([model.gguf.parent.name, *types])
    return cached(f"quantised-{_digest(_MAKER, Path(__file__))}/{name}", make) / "model.gguf"


def random_blocks(type_name: str, rows: int, columns: int, seed: int = 0, *, spread: float = 1.0) -> np.ndarray:
    """uint8 [rows, bytes a row]. Codes and sub-scales take all values; scales and offsets vary in size and sign."""
    kind, rng = GGMLQuantizationType[type_name], np.random.default_rng(seed)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if columns % block:
        raise ValueError(f"{columns} columns are not whole {type_name} blocks")
    if block == 1:
        values = rng.normal(0, spread, (rows, columns)).astype(np.float32)
        return gguf.quantize(values, kind).view(np.uint8)

    def draw(count: int, sizes: Sequence[float]) -> np.ndarray:
        blocks = rng.integers(0, 256, (count, block_bytes), np.uint8)
        for at, size in zip(_HALVES_AT[type_name], sizes, strict=True):
            blocks.view(np.float16)[:, at // 2] = size * rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
        return blocks

    # Each factor's effect is measured alone, so that all weigh the same in the values.
    alone = np.eye(len(_HALVES_AT[type_name]))
    sizes = [spread / len(alone) ** 0.5 / gguf.dequantize(draw(256, unit), kind).std() for unit in alone]
    return draw(rows * columns // block, sizes).reshape(rows, columns // block * block_bytes)


def _order(*order: object) -> None:
    maker, log = _maker()
    try:
        print(json.dumps(order), file=maker.stdin, flush=True)
        if not maker.stdout.readline():
            log.seek(0)
            raise RuntimeError(f"making the tiny model {order} failed:\n{log.read()[-4000:]}")
    except BaseException:
        _maker.cache_clear()
        _stop(maker)
        raise


@functools.cache
def _maker() -> tuple[subprocess.Popen, IO[str]]:
    command = [sys.executable, "-P", _MAKER, llama_cpp.source()]
    log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (it lives as long as the process)
    maker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
    atexit.register(_stop, maker)
    return maker, log


def _stop(maker: subprocess.Popen) -> None:
    maker.kill()
    maker.wait()


def _block(kind: GGMLQuantizationType) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def _digest(*sources: Path) -> str:
    return hashlib.sha256(b"".join([llama_cpp.RELEASE.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:12]
