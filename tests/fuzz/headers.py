"""Fuzzes the bytes of a GGUF or safetensors file."""

import json
import tempfile
from pathlib import Path

import numpy as np

from support.models.gguf_files import write_gguf
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

_SCRATCH = tempfile.TemporaryDirectory(prefix="fuzz-")
_FOLDER = Path(_SCRATCH.name)
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_CONFIG = dict.fromkeys([*_SIZES, "max_position_embeddings"], 2) | {"model_type": "llama", "tie_word_embeddings": True}
_KEYS = {"text": "é", "number": 0.5, "flag": True, "texts": ["a", "bc"], "numbers": [1, 2], "general.alignment": 8}
_TENSORS = {"a": ("Q8_0", np.zeros((2, 34), np.uint8)), "b": ("F32", np.zeros((1, 8), np.uint8))}


def seeds():
    (_FOLDER / "config.json").write_text(json.dumps(_CONFIG))
    split = {"split.count": 2, "split.tensors.count": 3}
    write_gguf(_FOLDER / "m-00002-of-00002.gguf", split | {"split.no": 1}, {"c": _TENSORS["b"]})
    files = [write_gguf(_FOLDER / "seed", keys, _TENSORS).read_bytes() for keys in (_KEYS, split | {"split.no": 0})]
    names = ["model.norm.weight", *(f"model.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in (0, 1))]
    entries = {
        name: {"dtype": "F32", "shape": [1, 2], "data_offsets": [8 * at, 8 * at + 8]} for at, name in enumerate(names)
    }
    header = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    return [*files, len(header).to_bytes(8, "little") + header + bytes(24)]


def run(data):
    path = _FOLDER / ("m-00001-of-00002.gguf" if data.startswith(b"GG") else "model.safetensors")
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError as error:
        assert str(_FOLDER) in str(error), f"no file is named: {error}"
        return False
    for name, info in checkpoint.tensors.items():
        if info.shape and all(info.shape):
            rows = int(np.prod(info.shape[:-1]))
            assert checkpoint.read(name, (0, rows), (0, info.shape[-1])).nbytes <= len(data) + 8
    return True
