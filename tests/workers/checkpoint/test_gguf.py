"""GGUF files, with the gguf package as writer and oracle."""

import contextlib
import os
import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest

from support.models.gguf_files import NEWER_TYPES, write_gguf
from support.models.tiny import quantised, random_blocks, tiny_model
from support.oracles import llama_cpp
from tandem.kernels.quant.formats import GGUF_FORMATS
from tandem.workers.checkpoint import storage
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.sources.opening import open_checkpoint

TENSORS = {f"t{seed}": ("Q8_0", random_blocks("Q8_0", 3, 64, seed)) for seed in range(5)}


@pytest.fixture
def small(tmp_path):
    return write_gguf(tmp_path / "small.gguf", {"words": ["a", "né", ""], "sizes": [1, 2]}, TENSORS)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "big.gguf", {"name": "big"}, TENSORS, split_max_tensors=3, small_first_shard=True)
    return [tmp_path / f"big-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_a_converted_model_reads_as_in_the_gguf_package():
    types = [name for name in GGUF_FORMATS if name not in NEWER_TYPES]
    path = quantised(tiny_model("qwen3"), types)
    ours, theirs = open_checkpoint(path), gguf.GGUFReader(path)
    assert ours.metadata == {key: each.contents() for key, each in theirs.fields.items() if key[:5] != "GGUF."}
    assert {info.type for info in ours.tensors.values()} == set(types)
    assert len(ours.tensors) == len(theirs.tensors)
    for tensor in theirs.tensors:
        shape = tuple(tensor.shape[::-1])
        assert ours.tensors[tensor.name] == TensorInfo(shape, tensor.tensor_type.name)
        rows = shape[0] if len(shape) == 2 else 1
        assert ours.read(tensor.name, (0, rows), (0, shape[-1])).tobytes() == tensor.data.tobytes()


def test_a_large_vocabulary_is_read_whole():
    metadata = open_checkpoint(llama_cpp.source() / "models/ggml-vocab-gemma-4.gguf").metadata
    assert len(metadata["tokenizer.ggml.tokens"]) == len(metadata["tokenizer.ggml.token_type"]) == 262144
    assert metadata["tokenizer.ggml.tokens"][106] == "<turn|>"


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_any_slice_holds_the_files_bytes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_WINDOW_BYTES", 5000)
    kind, data = GGUF_FORMATS[name], random_blocks(name, 37, 1024)
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", {"general.alignment": 256}, {"w": (name, data)}))
    rng = random.Random(0)
    for _ in range(40):
        top, bottom = sorted(rng.choices(range(38), k=2))
        left, right = sorted(rng.choices(range(0, 1025, 256), k=2))
        read = checkpoint.read("w", (top, bottom), (left, right))
        np.testing.assert_array_equal(read, data[top:bottom, kind.row_bytes(left) : kind.row_bytes(right)], strict=True)
        assert read.flags.writeable and read.flags.c_contiguous and read.flags.owndata
    process = psutil.Process()
    assert str(checkpoint.path) not in [each.path for each in process.memory_maps() + process.open_files()]


@pytest.mark.parametrize(
    ("rows", "columns"), [((0, 4), (0, 64)), ((2, 1), (0, 64)), ((0, 1), (0, 96)), ((0, 1), (16, 64))]
)
def test_a_slice_outside_the_tensor_or_inside_a_block_is_an_error(small, rows, columns):
    with pytest.raises(ValueError, match="t0"):
        open_checkpoint(small).read("t0", rows, columns)


def test_a_type_without_kernels_keeps_its_name(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tensors={"w": ("TQ2_0", np.zeros((2, 66), np.uint8))})
    assert open_checkpoint(path).tensors == {"w": TensorInfo((2, 256), "TQ2_0")}


def test_any_part_the_folder_or_a_link_opens_all_parts(parts, tmp_path):
    (tmp_path / "mmproj-big-f16.gguf").touch()
    (tmp_path / "._big-00001-of-00003.gguf").touch()
    (tmp_path / "link").symlink_to(parts[2])
    for given in (*parts, tmp_path, tmp_path / "link"):
        checkpoint = open_checkpoint(given)
        assert (checkpoint.path, checkpoint.metadata["name"]) == (parts[0], "big")
        for name, (_, data) in TENSORS.items():
            np.testing.assert_array_equal(checkpoint.read(name, (0, 3), (0, 64)), data)


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part_is_named(parts, lost, tmp_path):
    parts[lost].unlink()
    for given in (parts[lost - 1], tmp_path):
        with pytest.raises(CheckpointError, match=f"missing {parts[lost].name}"):
            open_checkpoint(given)


def test_a_renamed_or_misnumbered_part_is_refused(parts, tmp_path):
    (tmp_path / "mine.gguf").write_bytes(parts[0].read_bytes())
    with pytest.raises(CheckpointError, match=r"mine\.gguf is one of 3 parts"):
        open_checkpoint(tmp_path / "mine.gguf")
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(CheckpointError, match=f"{parts[2].name} is not part 3 of 3"):
        open_checkpoint(parts[0])


def test_a_folder_of_several_models_lists_them(small, parts):
    with pytest.raises(CheckpointError, match=r"several models.*big-00001-of-00003\.gguf, small\.gguf"):
        open_checkpoint(small.parent)


def _replacing(old, new):
    return lambda data: data.replace(old, new, 1)


T0 = b"t0" + struct.pack("<IQQ", 2, 64, 3)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (lambda _: b"\n<!DOCTYPE html><html>", "is an HTML page"),
        (lambda _: b"PK\x03\x04", "is not a GGUF file"),
        (lambda data: data[:-100], "is truncated.*tensor t4"),
        (_replacing(b"GGUF\3\0\0\0", b"GGUF\0\0\0\3"), "big-endian"),
        (_replacing(b"GGUF\3", b"GGUF\1"), "version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "is damaged: it claims .* tensors"),
        (_replacing(b"words" + struct.pack("<IIQ", 9, 8, 3), b"words" + struct.pack("<IIQ", 9, 8, 1 << 40)), "words"),
        (_replacing(T0 + b"\x08", T0 + b"\x63"), "t0 has unknown type id 99"),
        (_replacing(T0 + b"\x08", T0 + b"\x0c"), "not whole Q4_K blocks"),
        (_replacing(b"t1\2", b"t0\2"), "appears twice"),
        (_replacing(b"general.architecture", b"general.architectuRE"), "no general.architecture"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(small, damage, cause):
    small.write_bytes(damage(small.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"small\.gguf.*{cause}"):
        open_checkpoint(small)


def test_a_file_cut_anywhere_is_called_truncated(small):
    checkpoint = open_checkpoint(small)
    for size in range(small.stat().st_size - 32, 3, -1):
        os.truncate(small, size)
        with pytest.raises(CheckpointError, match="is truncated"):
            open_checkpoint(small)
    with pytest.raises(CheckpointError, match="cut short after it was opened"):
        checkpoint.read("t0", (0, 3), (0, 32))


def test_a_damaged_header_raises_nothing_but_a_checkpoint_error(parts):
    for path in parts[:2]:
        whole = path.read_bytes()
        for at in range(min(len(whole), 300)):
            for byte in (0, 9, 255):
                path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
                with contextlib.suppress(CheckpointError):
                    open_checkpoint(path)
        path.write_bytes(whole)


def test_reading_headers_does_not_import_torch(small):
    script = (
        "import sys, tandem.cluster.text.chat.template; from tandem.workers.sources import locate, opening;"
        "opening.open_checkpoint(locate.locate(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-I", "-c", script, small], check=True)
