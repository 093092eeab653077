"""The benchmark files of Gemma 4 must have the real model's sizes, and plan."""

import collections
import math
import runpy
from pathlib import Path

import pytest

from support.engines.engine import plan_for
from support.oracles import llama_cpp
from tandem.workers.sources.opening import open_checkpoint

write = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shaped_gguf.py"))["write"]
pytestmark = pytest.mark.slow  # Each file's vocabulary takes seconds to write.


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    path = tmp_path_factory.mktemp("shaped") / "target.gguf"
    write("gemma4-26b-a4b", path, header_only=True)
    return open_checkpoint(path)


def test_it_has_the_published_settings_weights_and_types(target):
    """llama.cpp's test vocabulary keeps the real model's header."""
    real = open_checkpoint(llama_cpp.vocabulary("gemma-4")).metadata
    for key in (key for key in real if key.startswith("gemma4.")):
        assert target.metadata[key] == real[key], key
    assert sum(math.prod(info.shape) for info in target.tensors.values()) == pytest.approx(25.23e9, abs=5e6)
    types = collections.Counter(info.type for info in target.tensors.values())
    assert (types["Q5_0"], types["Q8_0"]) == (32, 28)
    assert target.path.stat().st_size == pytest.approx(16.8e9, rel=0.003)


def test_a_slots_ring_buffers_hold_little_more_than_their_windows_whatever_the_chunk(target):
    few, many = (
        plan_for(target.path, kind="cuda", devices=4, limits=dict(parallel=parallel, prefill_chunk=2048))
        for parallel in (1, 2)
    )
    window_bytes = 25 * 1024 * 2 * 8 * 256 * 2
    slot_bytes = sum(b.cache_bytes - a.cache_bytes for a, b in zip(few.shards, many.shards, strict=True))
    assert slot_bytes == window_bytes * 9 // 8


def test_its_drafters_fit_a_shortened_target(tmp_path):
    write("gemma4-26b-a4b", tmp_path / "target.gguf", "nvfp4", layers=6, header_only=True)
    write("gemma4-26b-a4b-eagle3", tmp_path / "draft.gguf", layers=6, header_only=True)
    plan = plan_for(tmp_path / "target.gguf", tmp_path / "draft.gguf", kind="cuda")
    assert (plan.spec_type, plan.engine_config.aux_layers) == ("draft-eagle3", (0, 3, 5))
    write("gemma4-26b-a4b-assistant", tmp_path / "draft.gguf", header_only=True)
    assert plan_for(tmp_path / "target.gguf", tmp_path / "draft.gguf", kind="cuda").spec_type == "draft-mtp"
