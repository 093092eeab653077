"""Fingerprints tell whether another machine has the same model."""

import shutil

import gguf
import pytest

from support.draft_models.drafters import tiny_assistant, with_mtp
from support.models.tiny import tiny_model
from tandem.workers.draft_models.registry import describe_drafter
from tandem.workers.models.registry import describe
from tandem.workers.sources.fingerprint import compare_fingerprints, fingerprint
from tandem.workers.sources.opening import open_checkpoint


@pytest.mark.parametrize("form", ["gguf", "hf"])
def test_a_copy_matches_and_a_different_or_missing_model_is_named(tmp_path, form):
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


@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_a_drafters_view_has_the_fingerprint_of_its_file(kind):
    target = with_mtp(tiny_model("qwen35")) if kind == "mtp" else tiny_model("gemma4moe")
    path = None if kind == "mtp" else tiny_assistant(target).gguf
    view = describe_drafter(describe(open_checkpoint(target.gguf)), path, "draft-mtp").architecture.checkpoint
    assert compare_fingerprints({view.path: fingerprint(view)}) is None
