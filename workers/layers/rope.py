"""The frequencies of rotary position embeddings (RoPE), with the scalings that GGUF records."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.weights.header import Header

_HEAD_DIMS = (*range(16, 257, 16), 512)


@dataclass(frozen=True)
class RoPE:
    inv_freq: Tensor
    scale: float  # It multiplies the rotated dimensions, as YaRN's attention factor does.
    interleaved: bool  # Adjacent dimensions rotate together (GPT-J style), instead of the two halves (NeoX style).
    head_dim: int


def read_head_dim(header: Header, suffix: str = "") -> int:
    default = header.hidden_size // header.count("attention.head_count", layer=0)
    size = header.count(f"attention.key_length{suffix}", default)
    if size not in _HEAD_DIMS or header.count(f"attention.value_length{suffix}", size) != size:
        header.refuse(f"keys and values must have one head size, 512 or a multiple of 16 to 256; the keys' is {size}")
    return size


def read_rotary_dim(header: Header, key: str, head_dim: int, default: int | None = None) -> int:
    """Return how many dimensions of a head are rotated."""
    if (rotary_dim := header.count(key, default)) % 2 or rotary_dim > head_dim:
        header.refuse(f"{key} is {rotary_dim}, which does not fit heads of size {head_dim}")
    return rotary_dim


def read_rope(header: Header, interleaved: bool, sliding: bool = False) -> RoPE:
    """With `sliding`, read the keys that end in `_swa`. They describe sliding-window layers, which are not scaled."""
    suffix = "_swa" if sliding else ""
    head_dim, base = read_head_dim(header, suffix), header.number(f"rope.freq_base{suffix}", 10000.0)
    inv_freq = default_inv_freq(read_rotary_dim(header, f"rope.dimension_count{suffix}", head_dim, head_dim), base)
    if sliding:
        return RoPE(inv_freq, 1.0, interleaved, head_dim)
    if divisors := header.optional("rope_freqs.weight", len(inv_freq)):
        data = header.checkpoint.read("rope_freqs.weight", (0, 1), (0, len(inv_freq)))
        inv_freq /= QuantTensor(divisors.format, torch.from_numpy(data)).dequantise()[0]

    scaling = header.setting("rope.scaling.type", "linear")
    factor = header.setting("rope.scaling.factor", header.setting("rope.scale_linear", 0))
    factor = header.number("rope.scaling.factor", factor) if factor else 1.0
    scale = header.number("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        inv_freq /= factor
    elif scaling == "yarn":
        inv_freq = yarn_inv_freq(header, inv_freq, base, factor)
        scale *= _yarn_attention_factor(header, factor)
    elif scaling != "none":
        header.refuse(f"RoPE scaling of type {scaling!r} is not supported")
    if not divisors and not inv_freq.isfinite().all():  # A file that is only planned may have no weights yet.
        header.refuse("the RoPE frequencies are not all finite: their base or a scaling factor is wrong")
    return RoPE(inv_freq, scale, interleaved, head_dim)


def default_inv_freq(rotary_dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, rotary_dim, 2) / rotary_dim)


def yarn_inv_freq(header: Header, inv_freq: Tensor, base: float, factor: float) -> Tensor:
    return inv_freq.lerp(inv_freq / factor, _yarn_ramp(header, 2 * len(inv_freq), base))


def _yarn_attention_factor(header: Header, factor: float) -> float:
    """llama.cpp's converter writes either of two settings to one GGUF key, and only the value tells them apart.

    transformers' `attention_factor` replaces the default, which is above 1. vLLM's `attn_factor` scales the default
    down, and both transformers and llama.cpp ignore that. DeepSeek-R1-0528-Qwen3-8B has the second.
    """
    default = 1 + 0.1 * math.log(max(factor, 1))
    stated = header.number("rope.scaling.yarn_attn_factor", default)
    return default if stated <= 1 and header.checkpoint.container == "gguf" else stated


def _yarn_ramp(header: Header, rotary_dim: int, base: float) -> Tensor:
    """Return a weight for each frequency: 0 for a high one, which is kept, up to 1 for a low one, which is scaled."""
    if base <= 1:
        header.refuse(f"YaRN needs a RoPE base above 1, not {base}")
    trained = header.count("rope.scaling.original_context_length", header.count("context_length"))

    def correction_dim(rotations: float) -> float:
        return rotary_dim / 2 * math.log(trained / (2 * math.pi * rotations), base)

    low = correction_dim(header.number("rope.scaling.yarn_beta_fast", 32))
    high = correction_dim(header.number("rope.scaling.yarn_beta_slow", 1))
    if header.setting("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotary_dim - 1)
    return ((torch.arange(rotary_dim // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
