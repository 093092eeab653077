"""Small GGUF files, written by the gguf package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

FP8 = "F8_E4M3"
NEWER_TYPES = {"Q2_0": 42, FP8: 43}  # The gguf package lacks them.


def add_blocks(writer: gguf.GGUFWriter, name: str, kind: str, data: np.ndarray) -> None:
    if kind in NEWER_TYPES:  # The writer looks up the block size of unsigned bytes only.
        columns = data.shape[-1] if kind == FP8 else data.shape[-1] // 18 * 64
        writer.add_tensor(name, data.view(np.int8), (*data.shape[:-1], columns), NEWER_TYPES[kind])
    else:
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])


def write_gguf(
    path: Path,
    keys: Mapping[str, Any] | None = None,
    tensors: Mapping[str, tuple[str, np.ndarray]] | None = None,
    **options: Any,
) -> Path:
    """Write a file. `tensors` gives each tensor's type and its rows as bytes, and `options` go to the writer."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (keys or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, data) in (tensors or {}).items():
        add_blocks(writer, name, kind, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_keys(source: Path, path: Path, keys: Mapping[str, Any]) -> Path:
    """Write a copy of an F32 file, with these keys added or changed."""
    return with_tensors(source, path, {}, keys)


def with_tensors(
    source: Path, path: Path, tensors: Mapping[str, np.ndarray | None], keys: Mapping[str, Any] = {}
) -> Path:
    """Write a copy of an F32 file, with these tensors and keys added or changed. None removes one."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *keys):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in ({tensor.name: tensor.data for tensor in reader.tensors} | dict(tensors)).items():
        if data is not None:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
