"""Shows the tensor layouts that llama.cpp's converter writes only at times, or for one family, as its usual ones."""

import re
from collections.abc import Mapping
from typing import Any

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.linear_heads import SIZE_KEYS, LinearHeads
from tandem.workers.checkpoint.storage import StoredTensor

# A conversion keeps the scales of an FP8 KV cache. No cache type here uses them.
_KV_CACHE_SCALE = re.compile(r"blk\.\d+\.attn_(k\.k|v\.v)_scale")
_FUSED_QKV = re.compile(r"blk\.(\d{1,9})\.attn_qkv\.(weight|bias|scale|input_scale)")
_BLOCK_TENSOR = re.compile(r"(blk\.\d+\.)(.*)")
_MAX_LINEAR_HEADS = 4096


def in_default_layout(metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A fused tensor that cannot be split keeps its name, so the family refuses the file."""
    tensors = {}
    for name, tensor in stored.items():
        if not _KV_CACHE_SCALE.fullmatch(name):
            tensors.update(_split_qkv(name, metadata, stored) or {name: tensor})
    return _with_heads_in_turn(metadata, tensors) if metadata["general.architecture"] == "qwen3next" else tensors


def with_implied_keys(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """gpt-oss does not round the ends of YaRN's ramp, and the files from before GGUF had a key for that omit it."""
    implied = {"gpt-oss.rope.scaling.yarn_truncate": False} if metadata["general.architecture"] == "gpt-oss" else {}
    return {**implied, **metadata}


def _with_heads_in_turn(metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    sizes: list[Any] = [metadata.get(f"qwen3next.{key}") for key in SIZE_KEYS]
    if not all(isinstance(size, int) and 0 < size <= _MAX_LINEAR_HEADS for size in sizes) or sizes[1] % sizes[0]:
        raise views.ViewError(f"{', '.join(SIZE_KEYS)} are {sizes!r:.60}, which no linear heads have")
    heads, tensors = LinearHeads(*sizes), dict[str, StoredTensor]()
    for name, tensor in stored.items():
        at, own = match.groups() if (match := _BLOCK_TENSOR.fullmatch(name)) else ("", name)
        try:
            tensors |= {at + each: part for each, part in heads.reordered(own, tensor).items()}
        except views.ViewError as error:
            raise views.ViewError(f"{name} does not fit the model's settings: {error}") from None
    return tensors


def _split_qkv(name: str, metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    if not (match := _FUSED_QKV.fullmatch(name)):
        return {}
    fused, size = stored[name], _kv_size(int(match[1]), metadata, stored)
    names = [name.replace("qkv", part) for part in "qkv"]
    if not size or any(each in stored for each in names):
        return {}
    if match[2].endswith("scale"):
        return dict.fromkeys(names, fused)
    is_matrix = match[2] == "weight"
    end, take = (fused.rows, views.take_rows) if is_matrix else (fused.columns, views.take_columns)
    if len(fused.info.shape) != 1 + is_matrix or end <= 2 * size or not (is_matrix or fused.block == 1):
        return {}
    ranges = (0, end - 2 * size), (end - 2 * size, end - size), (end - size, end)  # Q may include an output gate.
    return {each: take(fused, [span]) for each, span in zip(names, ranges, strict=True)}


def _kv_size(layer: int, metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> int:
    """Return the rows of K, or 0 for a layer without attention. A Gated DeltaNet has an `attn_qkv` of its own."""

    def count(key: str, default: int = 0) -> int:
        value = metadata.get(f"{metadata['general.architecture']}.attention.{key}", default)
        value = value[layer] if isinstance(value, list) and layer < len(value) else value
        return value if isinstance(value, int) and value > 0 else 0

    heads, output = count("head_count"), stored.get(f"blk.{layer}.attn_output.weight")
    return output.columns // heads * count("head_count_kv", heads) if heads and output else 0
