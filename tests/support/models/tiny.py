"""Tiny random models from transformers and llama.cpp's converter, and random quantised blocks."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from support.cache import cached
from support.models.gguf_files import FP8, add_blocks
from support.models.group_blocks import e4m3_values, group_values, random_group_blocks
from support.oracles import llama_cpp
from support.script_process import ScriptProcess
from tandem.kernels.quant.formats import GROUP_FORMATS

FAMILIES = ("llama", "qwen2", "qwen3")

_MAKER = Path(__file__).with_name("tiny_maker.py")
_maker = ScriptProcess("the maker of tiny models", lambda: [_MAKER, llama_cpp.source()])

# Where each block keeps its half-precision factors: the scale, then any offset.
_HALVES_AT = {
    "Q2_0": (0,),
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q8_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0,)),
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
    """Return a tiny model of the family. Its files are shared between tests, so copy them before changing them.

    Variants 0 and 1 have sizes that K-quants fit, and higher ones are narrower. Odd ones tie their embeddings. All have
    the same vocabulary of 512 tokens.
    """
    name = f"tiny-{_digest(_MAKER)}/{family}-{variant}-{seed}"
    folder = cached(name, lambda folder: _maker.call(family, variant, seed, str(folder)))
    cases = json.loads((folder / "cases.json").read_text())
    return TinyModel(folder / "model.gguf", folder / "hf", tuple(Case(**case) for case in cases))


def quantised(model: TinyModel, types: Sequence[str], only: str = "") -> Path:
    """Return a copy whose matrices take these types in turn. A matrix skips the types that its rows do not fit.

    The gguf package cannot make K-quants, so beyond Q4_K such a matrix holds random blocks of the original's spread:
    take expected values from `weights_of` the copy. NVFP4 and FP8 matrices each get a small scale of their own,
    and so does each expert in them. Routers stay as they are, as do tensors without `only` in their names.
    """

    def make(folder: Path) -> None:
        reader, turns, weights = gguf.GGUFReader(model.gguf), itertools.cycle(types), {}
        writer = gguf.GGUFWriter(folder / "model.gguf", reader.fields["general.architecture"].contents())
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(key, field.contents(), *field.types)
        for seed, tensor in enumerate(reader.tensors):
            if (
                tensor.data.ndim == 1
                or "conv_base" in tensor.name
                or "ffn_gate_inp" in tensor.name
                or only not in tensor.name
            ):
                writer.add_tensor(tensor.name, tensor.data)
                weights[tensor.name] = tensor.data
                continue
            *stack, _, columns = tensor.data.shape
            rows, candidates = tensor.data.size // columns, itertools.islice(turns, len(types))
            kind = next((each for each in candidates if columns % _sizes(each)[0] == 0), "F32")
            spread, scale = float(tensor.data.std()), np.ones(stack or 1, np.float32)
            if kind in ("NVFP4", FP8):
                stored_spread = (300 if kind == "NVFP4" else 50) / (1 + seed % 3)
                data = random_blocks(kind, rows, columns, seed, spread=stored_spread)
                scale *= spread / stored_spread * np.linspace(1, 0.5, len(scale))
                writer.add_tensor(tensor.name.replace(".weight", ".scale"), scale)
                writer.add_tensor(tensor.name.replace(".weight", ".input_scale"), np.full_like(scale, 0.03))
            elif kind == "Q4_K":
                data = _q4_k(tensor.data)
            else:
                try:
                    data = gguf.quantize(tensor.data, GGMLQuantizationType[kind])
                except (NotImplementedError, KeyError):
                    data = random_blocks(kind, rows, columns, seed, spread=spread)
            data = data.reshape(*tensor.data.shape[:-1], -1)
            add_blocks(writer, tensor.name, kind, data)
            weights[tensor.name] = dequantised(kind, data) * scale.reshape(*stack, 1, 1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        np.savez(folder / "weights.npz", **weights)

    name = "-".join([model.gguf.parent.name, *types]) + only
    return cached(f"quantised-{_digest(_MAKER, Path(__file__))}/{name}", make) / "model.gguf"


def weights_of(copy: Path) -> Mapping[str, np.ndarray]:
    """Return the float32 values that a file from `quantised` stands for, by tensor name."""
    return dict(np.load(copy.with_name("weights.npz")))


def dequantised(type_name: str, data: np.ndarray) -> np.ndarray:
    """Dequantise with the gguf package, or by the definition of a type that it lacks."""
    if type_name == FP8:
        return e4m3_values(data)
    if type_name in GROUP_FORMATS:
        return group_values(type_name, data)
    if type_name == "Q2_0":  # This follows llama.cpp's dequantize_row_q2_0.
        blocks = data.reshape(-1, 18)
        codes = (blocks[:, 2:, None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(-1, 64).astype(np.float32)
        return ((codes - 1) * blocks[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)
    return gguf.dequantize(data, GGMLQuantizationType[type_name])


def random_blocks(type_name: str, rows: int, columns: int, seed: int = 0, *, spread: float = 1.0) -> np.ndarray:
    """Return uint8 [rows, bytes per row]. Codes and sub-scales take all values, and scales vary in size and sign."""
    (block, block_bytes), rng = _sizes(type_name), np.random.default_rng(seed)
    if columns % block:
        raise ValueError(f"{columns} columns are not whole {type_name} blocks")
    if type_name in GROUP_FORMATS:
        return random_group_blocks(type_name, rows, columns, rng, spread)
    if block == 1:
        values = rng.normal(0, spread, (rows, columns)).astype(np.float32)
        if type_name == FP8:
            return _e4m3(values)
        return gguf.quantize(values, GGMLQuantizationType[type_name]).view(np.uint8)

    def draw(count: int, sizes: Sequence[float]) -> np.ndarray:
        blocks = rng.integers(0, 256, (count, block_bytes), np.uint8)
        if type_name == "MXFP4":
            blocks[:, 0] = 127 + np.round(np.log2(sizes[0]) + rng.uniform(-2, 2, count))
        elif type_name == "NVFP4":
            blocks[:, :4] = _e4m3(sizes[0] * rng.uniform(0.1, 1.9, (count, 4)))
        elif type_name == "IQ1_M":  # The top nibbles of the last four words make up its factor.
            factors = (sizes[0] * rng.uniform(0.5, 1.5, (count, 1))).astype(np.float16).view(np.uint16)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (factors >> np.uint16([0, 4, 8, 12]) & 15) << 4
        else:
            for at, size in zip(_HALVES_AT[type_name], sizes, strict=True):
                blocks.view(np.float16)[:, at // 2] = size * rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
        return blocks

    # Each factor's effect is measured alone, so that all weigh the same in the values.
    alone = np.eye(len(_HALVES_AT[type_name]) if type_name in _HALVES_AT else 1)
    sizes = [spread / len(alone) ** 0.5 / dequantised(type_name, draw(256, unit)).std() for unit in alone]
    return draw(rows * columns // block, sizes).reshape(rows, columns // block * block_bytes)


def _q4_k(values: np.ndarray) -> np.ndarray:
    """Quantise to Q4_K, so that each group's codes span that group's range."""
    groups = values.reshape(-1, 8, 32)
    lows = np.minimum(groups.min(2), -1e-6)
    wanted = np.stack([(groups.max(2) - lows) / 15, -lows], 1)
    factors = (wanted.max(2) / 63).astype(np.float16)
    small = np.clip(np.round(wanted / factors[..., None]), 1, 63).astype(np.uint8)
    steps, offsets = (small * factors[..., None].astype(np.float32)).transpose(1, 0, 2)[..., None]
    codes = np.clip(np.round((groups + offsets) / steps), 0, 15).astype(np.uint8)
    early, late = small[..., :4], small[..., 4:]
    parts = (
        factors.view(np.uint8),
        early | late >> 4 << 6,
        late[:, 0] & 15 | late[:, 1] << 4,
        codes[:, ::2] | codes[:, 1::2] << 4,
    )
    return np.concatenate([part.reshape(len(groups), -1) for part in parts], 1).reshape(len(values), -1)


def _e4m3(values: np.ndarray) -> np.ndarray:
    """Round to E4M3, away from zero and up to the format's largest value."""
    sizes = dequantised(FP8, np.arange(126, dtype=np.uint8))
    return (np.searchsorted(sizes, abs(values)) + 128 * (values < 0)).astype(np.uint8)


def _sizes(type_name: str) -> tuple[int, int]:
    """Return the number of weights and of bytes in a block."""
    if form := GROUP_FORMATS.get(type_name):
        return form.block, form.block_bytes
    return {FP8: (1, 1), "Q2_0": (64, 18)}.get(type_name) or gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]


def _digest(*sources: Path) -> str:
    return hashlib.sha256(b"".join([llama_cpp.RELEASE.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:12]
