"""A folder as transformers saves it, shown under GGUF's names."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError, TensorInfo
from tandem.workers.checkpoint.documents import read_json
from tandem.workers.checkpoint.hf_config import translate_config
from tandem.workers.checkpoint.storage import (
    StoredCheckpoint,
    StoredTensor,
    check_complete,
    check_downloaded,
    unreadable,
)

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_MODULES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def open_safetensors(folder: Path) -> Checkpoint:
    config = translate_config(folder / "config.json")
    stored = {
        _gguf_name(name): tensor
        for path in _weight_files(folder)
        for name, tensor in _read_header(path).items()
        if not name.endswith("rotary_emb.inv_freq")  # Old exports saved what config.json already implies.
    }
    if config.tied and "output.weight" in stored:
        stored.setdefault("token_embd.weight", stored.pop("output.weight"))
    if not config.tied and "output.weight" not in stored:
        raise CheckpointError(f"{folder} has no lm_head.weight, and its config.json does not set tie_word_embeddings")
    if config.rope_freqs is not None:
        info = TensorInfo(config.rope_freqs.shape, "F32")
        stored["rope_freqs.weight"] = StoredTensor(info, 1, 4, config.rope_freqs.tobytes())
    return StoredCheckpoint(folder, "safetensors", config.metadata, stored)


def indexed_names(index: Path) -> list[str]:
    """The weight files that an index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise CheckpointError(f"{index} lists {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise CheckpointError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")
    names = indexed_names(folder / INDEX_FILE)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise CheckpointError(f"{folder} is missing {', '.join(missing)}, which {INDEX_FILE} lists")
    return [folder / name for name in names]


def _gguf_name(name: str) -> str:
    """A name with no counterpart stays, so that the model can refuse it in the user's own words."""
    module, _, kind = name.removeprefix("model.").rpartition(".")
    if (layer := _LAYER.fullmatch(module)) and layer[2] in _LAYER_MODULES:
        return f"blk.{layer[1]}.{_LAYER_MODULES[layer[2]]}.{kind}"
    return f"{_MODULES[module]}.{kind}" if module in _MODULES else name


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with open(path, "rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
            check_downloaded(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file: it starts with {start[:8]!r}")
            if size < 8 + length:
                raise CheckpointError(f"{path} is truncated: it ends inside its header. Download it again")
            file.seek(8)
            listed = msgspec.json.decode(file.read(length), type=dict[str, Any])
        entries = {name: msgspec.convert(each, _Entry) for name, each in listed.items() if name != "__metadata__"}
    except OSError as error:
        raise unreadable(path, error) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error

    tensors = {}
    for name, entry in entries.items():
        bits = re.search(r"\d+", entry.dtype)  # F32, BF16, F8_E4M3; BOOL takes a byte
        first, last = (8 + length + offset for offset in entry.data_offsets)
        tensors[name] = StoredTensor(
            TensorInfo(entry.shape, entry.dtype), 1, int(bits[0]) // 8 if bits else 1, path, first
        )
        if tensors[name].end != last:
            raise CheckpointError(
                f"{path}: {name} has {last - first:,} bytes, not those of {entry.dtype} {entry.shape}"
            )
    check_complete(path, size, tensors)
    return tensors
