import shutil

import gguf
import pytest

from support.tiny import tiny_model
from tandem.workers.sources.fingerprint import compare_fingerprints, fingerprint
from tandem.workers.sources.opening import open_checkpoint


@pytest.mark.parametrize("form", ["gguf", "hf"])
def test_a_copy_passes_and_another_model_or_none_is_named(tmp_path, form):
    original, other = (getattr(tiny_model("qwen3", variant), form) for variant in (2, 0))
    mark, copy = fingerprint(open_checkpoint(original)), tmp_path / original.name
    assert compare_fingerprints({copy: mark}) == f"{copy}: no such file or folder"
    (shutil.copytree if original.is_dir() else shutil.copy)(original, copy)
    assert compare_fingerprints({copy: mark}) is None
    assert compare_fingerprints({copy: mark, other: mark}) == f"its {other} differs from the replica's"


def test_other_weights_under_the_same_header_are_noticed(tmp_path):
    copy = shutil.copy(tiny_model("qwen3", 2).gguf, tmp_path / "tuned.gguf")
    mark = fingerprint(open_checkpoint(copy))
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        if "ffn_down" in tensor.name:
            tensor.data[:] *= 1.01
    assert "differs" in compare_fingerprints({copy: mark})
