"""Parses the header of one GGUF file. The gguf package's reader builds arrays for every token, which is slow."""

import mmap
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES

from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.checkpoint.storage import StoredTensor, check_complete, check_downloaded, unreadable

# Each type id maps to the type's name, its weights per block and its bytes per block. The first two types are newer
# than the gguf package.
_TENSOR_TYPES = {42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)} | {
    kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()
}
_NUMBERS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_STRING, _ARRAY = 8, 9

# These limits are far above any real file's, yet a damaged count cannot take minutes or gigabytes.
_MAX_COUNT = 1 << 22
_MAX_HEADER_BYTES = 1 << 28
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class GGUFHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> GGUFHeader:
    try:
        with open(path, "rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
            check_downloaded(path, start)
            if not start.startswith(b"GGUF"):
                raise CheckpointError(f"{path} is not a GGUF file: it starts with {start[:8]!r}")
            with mmap.mmap(file.fileno(), min(size, _MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
                header = _Parser(path, data).header()
    except OSError as error:
        raise unreadable(path, error) from error
    check_complete(path, size, header.tensors)
    return header


def header_is_cut(path: Path, start: bytes) -> bool:
    """Whether a GGUF's header continues past these first bytes of the file."""
    try:
        if start.startswith(b"GGUF"):
            _Parser(path, start).header()
    except _Truncated:
        return True
    return False


class _Truncated(CheckpointError):
    """The bytes end inside the header."""


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path, self._data, self._at = path, data, len(b"GGUF")

    def header(self) -> GGUFHeader:
        version = self._number("<I")
        if version not in (2, 3):
            found = "a big-endian GGUF file" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise CheckpointError(f"{self._path} is {found}; only little-endian versions 2 and 3 can be read")
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata = {}
        for _ in range(key_count):
            key = self._string()
            metadata[key] = self._value(key)
        tensors = dict(self._tensor() for _ in range(tensor_count))
        if len(metadata) < key_count or len(tensors) < tensor_count:
            raise self._damaged("a key or a tensor name appears twice")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"general.alignment is {alignment!r}")
        base = self._at + -self._at % alignment
        return GGUFHeader(metadata, {name: replace(each, offset=base + each.offset) for name, each in tensors.items()})

    def _tensor(self) -> tuple[str, StoredTensor]:
        name, dimensions = self._string(), self._number("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"tensor {name} has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("<Q") for _ in range(dimensions)]))
        type_id, offset = self._number("<I"), self._number("<Q")
        if type_id not in _TENSOR_TYPES:
            raise CheckpointError(
                f"{self._path}: tensor {name} has unknown type id {type_id}. The file may come from a fork of "
                "llama.cpp; use another quantisation, such as Q4_K_M"
            )
        type_name, block, block_bytes = _TENSOR_TYPES[type_id]
        tensor = StoredTensor(TensorInfo(shape, type_name), block, block_bytes, self._path, offset)
        if tensor.columns % block:
            raise self._damaged(f"the rows of {name} hold {tensor.columns} weights, not whole {type_name} blocks")
        return name, tensor

    def _value(self, key: str) -> Any:
        kind = self._number("<I")
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind, count = self._number("<I"), self._count(f"items in {key}")
            if kind in _NUMBERS:
                return np.frombuffer(self._take(count * struct.calcsize(_NUMBERS[kind])), _NUMBERS[kind]).tolist()
            if kind == _STRING:
                return self._strings(count)
        raise self._damaged(f"key {key} holds a value of unknown type {kind}")

    def _string(self) -> str:
        return self._take(self._number("<Q")).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """This inlines `_string`, since a vocabulary and its merges have nearly a million strings."""
        data, end, length_at, strings = self._data, self._at, struct.Struct("<Q").unpack_from, []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(data, end)[0]
                strings.append(data[start:end].decode("utf-8", "replace"))
        except (struct.error, OverflowError):
            raise self._overrun(end + 8) from None
        self._skip(end - self._at)
        return strings

    def _count(self, what: str) -> int:
        count: int = self._number("<Q")
        if count > _MAX_COUNT:
            raise self._damaged(f"it claims {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def _take(self, length: int) -> bytes:
        self._skip(length)
        return self._data[self._at - length : self._at]

    def _skip(self, length: int) -> None:
        self._at += length
        if self._at > len(self._data):
            raise self._overrun(self._at)

    def _overrun(self, end: int) -> CheckpointError:
        if end > _MAX_HEADER_BYTES:
            return self._damaged(f"its header claims more than {_MAX_HEADER_BYTES >> 20} MiB")
        return _Truncated(f"{self._path} is truncated: it ends inside its header. Download it again")

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {cause}")
