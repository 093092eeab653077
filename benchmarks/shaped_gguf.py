"""Writes a random-weight GGUF with a real model's shapes and quantisation.

Speed and memory are those of the real model; the text is nonsense and the vocabulary is made up.
llama.cpp loads these files too, so both engines can be timed on the same bytes.
"""

import argparse
import itertools
import math
import os
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Qwen3:
    layers: int
    hidden: int
    inner: int
    heads: int
    tied: bool
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151936


MODELS = {
    "qwen3-8b": Qwen3(layers=36, hidden=4096, inner=12288, heads=32, tied=False),
    "qwen3-0.6b": Qwen3(layers=28, hidden=1024, inner=3072, heads=16, tied=True),
}

# The type of most matrices, and of those that llama.cpp's quantiser gives more bits.
QUANTS = {"q4_k_m": (Type.Q4_K, Type.Q6_K), "q8_0": (Type.Q8_0, Type.Q8_0), "nvfp4": (Type.NVFP4, Type.NVFP4)}

_SCALE_AT = {Type.Q4_K: 0, Type.Q6_K: 208, Type.Q8_0: 0}  # byte offset of a block's half-precision scale
_NVFP4_SPREAD = 3.5  # of our random blocks, before their matrix's scale
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    value: float = 1.0  # fills an F32 tensor
    role: str = "weight"


def write(
    model: str, path: str | Path, quant: str = "q4_k_m", layers: int | None = None, header_only: bool = False
) -> int:
    """Returns the bytes of weights. The same arguments give the same file, which appears whole or not at all."""
    shape = replace(MODELS[model], layers=layers or MODELS[model].layers)
    tensors, partial = list(_with_scales(_tensors(shape, *QUANTS[quant]))), Path(f"{path}.{os.getpid()}.partial")
    writer = gguf.GGUFWriter(partial, "qwen3")
    _add_keys(writer, shape)
    _add_vocabulary(writer, shape.vocabulary)
    size = 0
    for tensor in tensors:
        stored = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
        writer.add_tensor_info(
            f"{tensor.name}.{tensor.role}", stored, np.dtype(np.uint8), math.prod(stored), tensor.type
        )
        size += writer.ggml_pad(math.prod(stored), writer.data_alignment)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if not header_only:
            rng = np.random.default_rng(0)
            for tensor in tensors:
                if tensor.type == Type.F32:
                    writer.write_tensor_data(np.full(tensor.shape, tensor.value, np.float32))
                else:
                    writer.write_tensor_data(_random_blocks(tensor, rng))
        writer.close()
        if header_only:
            os.truncate(partial, writer.ggml_pad(partial.stat().st_size, writer.data_alignment) + size)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return size


def _tensors(model: Qwen3, usual: Type, wide: Type) -> Iterator[_Tensor]:
    hidden, queries, keys = model.hidden, model.heads * model.head_size, model.kv_heads * model.head_size
    yield _Tensor("token_embd", (model.vocabulary, hidden), wide if model.tied else usual)
    if not model.tied:
        yield _Tensor("output", (model.vocabulary, hidden), wide)
    yield _Tensor("output_norm", (hidden,))
    for layer in range(model.layers):
        eighth, at = model.layers // 8, f"blk.{layer}."
        sensitive = wide if layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2 else usual
        yield _Tensor(at + "attn_norm", (hidden,))
        yield _Tensor(at + "ffn_norm", (hidden,))
        yield _Tensor(at + "attn_q_norm", (model.head_size,))
        yield _Tensor(at + "attn_k_norm", (model.head_size,))
        yield _Tensor(at + "attn_q", (queries, hidden), usual)
        yield _Tensor(at + "attn_k", (keys, hidden), usual)
        yield _Tensor(at + "attn_v", (keys, hidden), sensitive)
        yield _Tensor(at + "attn_output", (hidden, queries), usual)
        yield _Tensor(at + "ffn_gate", (model.inner, hidden), usual)
        yield _Tensor(at + "ffn_up", (model.inner, hidden), usual)
        yield _Tensor(at + "ffn_down", (hidden, model.inner), sensitive)


def _with_scales(tensors: Iterator[_Tensor]) -> Iterator[_Tensor]:
    for tensor in tensors:
        if tensor.type != Type.NVFP4:
            yield tensor
        elif tensor.name == "token_embd":  # llama.cpp takes no scale for it.
            yield tensor._replace(type=Type.Q8_0)
        else:
            yield tensor
            yield _Tensor(tensor.name, (1,), value=tensor.shape[-1] ** -0.5 / _NVFP4_SPREAD, role="scale")
            yield _Tensor(tensor.name, (1,), value=0.01, role="input_scale")


def _add_keys(writer: gguf.GGUFWriter, model: Qwen3) -> None:
    writer.add_block_count(model.layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.inner)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE in which a space and up to four letters make one token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(byte) for byte in visible] + [chr(256 + index) for index in range(256 - len(visible))]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
    spelled = (word for length in range(1, 5) for word in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["\u0120" + "".join(word) for word in itertools.islice(spelled, size - 256 - len(special))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + words + special)
    writer.add_token_types([1] * (size - len(special)) + [3] * len(special))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 4)
    writer.add_eos_token_id(size - 2)
    writer.add_mask_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHATML)


def _random_blocks(tensor: _Tensor, rng: np.random.Generator) -> np.ndarray:
    """Blocks whose values have mean 0 and keep a unit input at about unit size."""
    block, size = gguf.GGML_QUANT_SIZES[tensor.type]
    count = math.prod(tensor.shape) // block
    data = rng.bit_generator.random_raw(-(-count * size // 8)).view(np.uint8)[: count * size].reshape(count, size)
    if tensor.type == Type.NVFP4:  # Its groups' scales run from 0.5 to 1.875.
        data[:, :4] = data[:, :4] & 0x0F | 0x30
        return data
    if tensor.type == Type.Q4_K:  # Each group's minimum equals its scale, which centres it.
        data[:, 8:12] = data[:, 4:8]
        data[:, 12:16] = (data[:, 12:16] & 0x0F) * 17

    def set_scale(blocks: np.ndarray, scale: float) -> None:
        halves, at = blocks.view(np.float16), _SCALE_AT[tensor.type] // 2
        halves[::2, at], halves[1::2, at] = scale, -scale
        if tensor.type == Type.Q4_K:
            halves[:, 1] = halves[:, 0] * np.float16(7.5)

    sample = data[:256].copy()
    set_scale(sample, 1.0)
    set_scale(data, tensor.shape[-1] ** -0.5 / float(gguf.dequantize(sample, tensor.type).std()))
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=lambda text: Path(text).expanduser())
    parser.add_argument("--quant", type=str.lower, choices=QUANTS, default="q4_k_m")
    parser.add_argument("--layers", type=int, help="cut the model short")
    parser.add_argument("--header-only", action="store_true", help="a sparse file of full length, for planning")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        size = write(args.model, args.path, args.quant, args.layers, args.header_only)
    except OSError as error:
        parser.exit(1, f"{args.path} cannot be written: {error.strerror or error}\n")
    print(f"{args.path}: {size / 1e9:.2f} GB of weights")


if __name__ == "__main__":
    main()
