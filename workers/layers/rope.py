"""Rotary position frequencies, with the scalings that GGUF records."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.weights.header import Header

_HEAD_SIZES = (*range(16, 257, 16), 512)


@dataclass(frozen=True)
class RoPE:
    frequencies: Tensor
    magnitude: float
    adjacent_pairs: bool
    size: int  # of the heads that it turns


def head_size(header: Header, suffix: str = "") -> int:
    usual = header.count("embedding_length") // header.count("attention.head_count", layer=0)
    size = header.count(f"attention.key_length{suffix}", usual)
    if size not in _HEAD_SIZES or header.count(f"attention.value_length{suffix}", size) != size:
        header.refuse(f"keys and values must have one head size, 512 or a multiple of 16 to 256; the keys' is {size}")
    return size


def read_rope(header: Header, adjacent_pairs: bool, sliding: bool = False) -> RoPE:
    """`sliding` is for the layers that a file describes apart, by keys that end in `_swa`. No scaling applies there."""
    suffix = "_swa" if sliding else ""
    size, base = head_size(header, suffix), header.number(f"rope.freq_base{suffix}", 10000.0)
    turned = header.count(f"rope.dimension_count{suffix}", size)
    if turned % 2 or turned > size:
        header.refuse(f"rope.dimension_count{suffix} is {turned}, which does not fit heads of size {size}")
    frequencies = plain_frequencies(turned, base)
    if sliding:
        return RoPE(frequencies, 1.0, adjacent_pairs, size)
    if divisors := header.optional("rope_freqs.weight", turned // 2):
        data = header.checkpoint.read("rope_freqs.weight", (0, 1), (0, turned // 2))
        frequencies /= QuantTensor(divisors.format, torch.from_numpy(data)).dequantise()[0]

    scaling = header.setting("rope.scaling.type", "linear")
    factor = header.setting("rope.scaling.factor", header.setting("rope.scale_linear", 0))
    factor = header.number("rope.scaling.factor", factor) if factor else 1.0
    magnitude = header.number("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        frequencies = yarn_frequencies(header, frequencies, base, factor)
        magnitude *= _yarn_magnitude(header, factor)
    elif scaling != "none":
        header.refuse(f"rotary scaling of type {scaling!r} is not supported")
    if not divisors and not frequencies.isfinite().all():  # A file that is only planned may have no weights yet.
        header.refuse("the rotary frequencies are not all numbers: their base or a scaling factor is wrong")
    return RoPE(frequencies, magnitude, adjacent_pairs, size)


def plain_frequencies(turned: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, turned, 2) / turned)


def yarn_frequencies(header: Header, frequencies: Tensor, base: float, factor: float) -> Tensor:
    return frequencies.lerp(frequencies / factor, _yarn_ramp(header, 2 * len(frequencies), base))


def _yarn_magnitude(header: Header, factor: float) -> float:
    """llama.cpp's converter writes either of two settings to one GGUF key, and only the value tells them apart.

    transformers' `attention_factor` replaces the usual magnitude, which is above 1. vLLM's `attn_factor` scales it
    down, and both transformers and llama.cpp ignore that. DeepSeek-R1-0528-Qwen3-8B has the second.
    """
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = header.number("rope.scaling.yarn_attn_factor", usual)
    return usual if stated <= 1 and header.checkpoint.container == "gguf" else stated


def _yarn_ramp(header: Header, turned: int, base: float) -> Tensor:
    """0 for pairs that turn often within the trained context, and stay as they are; 1 for those that are slowed."""
    if base <= 1:
        header.refuse(f"YaRN needs a rotary base above 1, not {base}")
    trained = header.count("rope.scaling.original_context_length", header.count("context_length"))

    def pair_with(turns: float) -> float:
        return turned / 2 * math.log(trained / (2 * math.pi * turns), base)

    low = pair_with(header.number("rope.scaling.yarn_beta_fast", 32))
    high = pair_with(header.number("rope.scaling.yarn_beta_slow", 1))
    if header.setting("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, turned - 1)
    return ((torch.arange(turned // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
