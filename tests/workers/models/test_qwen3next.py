"""Qwen3-Next: files from llama.cpp's converter and folders from transformers, through real engines."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.draft_models.drafters import with_mtp
from support.engines.drafting import BY_CHANCE, assert_proposals_are_the_references
from support.engines.engine import complete, request, start_engine
from support.engines.matching import assert_matches_transformers
from support.models.gguf_files import with_keys, with_tensors
from support.models.tiny import tiny_model
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

slow = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def contents(checkpoint, name):
    *stack, columns = checkpoint.tensors[name].shape
    return checkpoint.read(name, (0, int(np.prod(stack))), (0, columns)).view("<f4").ravel()


@each_kind
@pytest.mark.parametrize(
    ("variant", "file", "layout"),
    [
        (3, "gguf", dict(devices=2, tensor_split=(3, 1))),
        pytest.param(0, "gguf", dict(devices=1), marks=slow),
        pytest.param(0, "gguf", dict(devices=3), marks=slow),
        pytest.param(0, "gguf", dict(devices=3, split_mode="layer"), marks=slow),
        pytest.param(3, "hf", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=slow),
    ],
    ids=str,
)
def test_it_matches_transformers(variant, file, layout, kind):
    model = tiny_model("qwen3next", variant)
    assert_matches_transformers(model, getattr(model, file), kind, **layout)


def test_a_folder_and_an_older_file_with_ssm_in_show_the_tensors_of_the_converters_file(tmp_path):
    model = tiny_model("qwen3next", 3)
    released, changes = load_file(model.hf / "model.safetensors"), {}
    for layer in (0, 2):
        changes |= {f"blk.{layer}.attn_{name}.weight": None for name in ("qkv", "gate")}
        changes[f"blk.{layer}.ssm_in.weight"] = released[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
    converted = open_checkpoint(model.gguf)
    for other in map(open_checkpoint, (model.hf, with_tensors(model.gguf, tmp_path / "old.gguf", changes))):
        assert describe(other).layers and other.tensors.keys() == converted.tensors.keys()
        for name in converted.tensors:
            np.testing.assert_allclose(contents(other, name), contents(converted, name), rtol=1e-6, err_msg=name)


@slow
@each_kind
@pytest.mark.parametrize(("file", "devices"), [("gguf", 2), ("hf", 1)])
def test_mtp_drafts_match_the_reference(file, devices, kind):
    target = tiny_model("qwen3next")
    model = with_mtp(target)
    with start_engine(getattr(model, file), mtp=True, kind=kind, devices=devices, limits=BY_CHANCE) as engine:
        assert_proposals_are_the_references(engine, model, target, [target.cases[i].prompt for i in (1, 2)], kind)


@slow
@each_kind
def test_mtp_and_a_prefix_cache_hit_leave_transformers_tokens(kind):
    target, limits = tiny_model("qwen3next"), dict(reuse_prefixes=True, snapshots=2)
    case = target.cases[3]
    with start_engine(with_mtp(target).gguf, mtp=True, kind=kind, limits=limits) as engine:
        (cold,), (warm,) = (complete(engine, [request(case.prompt)]) for _ in range(2))
    assert cold.tokens == warm.tokens == case.tokens and cold.drafted and warm.cached == 256


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ssm.group_count": 5}, r"are \[5, 12, 64\], which no linear heads have"),
        ({"ssm.state_size": "64"}, "which no linear heads have"),
        ({"ssm.time_step_rank": 8}, "blk.0.ssm_a does not fit the model's settings"),
        ({"ssm.v_head_reordered": True}, "v_head_reordered"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(keys, cause, tmp_path):
    keys = {f"qwen3next.{key}": value for key, value in keys.items()}
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{cause}"):
        describe(open_checkpoint(with_keys(tiny_model("qwen3next", 3).gguf, tmp_path / "model.gguf", keys)))
