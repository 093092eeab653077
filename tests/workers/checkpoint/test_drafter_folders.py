"""Drafters' published folders must look like what llama.cpp's converter makes of them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.draft_models.drafters import VARIANTS, tiny_drafter
from support.models.tiny import tiny_model
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture
def changed(tmp_path):
    """Opens a copy of a tiny drafter whose config.json has these changes, or what `rewrite` makes of it."""

    def open_changed(kind, variant=0, rewrite=dict, **changes):
        folder = shutil.copytree(tiny_drafter(kind, tiny_model("qwen35"), variant).hf, tmp_path, dirs_exist_ok=True)
        config = rewrite(json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config | changes))
        return open_checkpoint(folder)

    return open_changed


def values(checkpoint, name):
    info = checkpoint.tensors[name]
    data = checkpoint.read(name, (0, int(np.prod(info.shape[:-1]))), (0, info.shape[-1]))
    return data.view({"F32": np.float32, "I64": np.int64}[info.type]).reshape(info.shape)


def as_speculators(config):
    """A z-lab config.json as speculators would write it, less what it has defaults for."""
    own, kind = config.pop("dflash_config"), config.pop("architectures")[0].removesuffix("DraftModel").lower()
    del config["is_causal"]
    return {
        "speculators_model_type": kind,
        "transformer_layer_config": config,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in own["target_layer_ids"]],
        "mask_token_id": own["mask_token_id"],
        "draft_vocab_size": config["vocab_size"],
    }


@pytest.mark.parametrize(("kind", "variant"), [(kind, v) for kind, count in VARIANTS.items() for v in range(count)])
def test_keys_and_tensors_are_the_converters(kind, variant):
    drafter = tiny_drafter(kind, tiny_model("qwen35"), variant)
    ours, converted = open_checkpoint(drafter.hf), open_checkpoint(drafter.gguf)
    assert ours.architecture == converted.architecture
    keys = {k: v for k, v in converted.metadata.items() if k.startswith(f"{ours.architecture}.") or "mask_token" in k}
    keys.pop("dflash.rope.dimension_sections", None)  # The converter reads these two off the target.
    if (kind, variant) == ("eagle3", 2):
        keys["eagle3.target_layers"] = None
    for key, value in keys.items():
        assert ours.metadata.get(key) == (pytest.approx(value) if isinstance(value, float) else value), key
    assert {key.partition(".")[2] for key in ours.metadata.keys() - keys.keys()} <= {
        "embedding_scale",
        *("architecture", "vocab_size", "rope.dimension_count", "attention.causal"),
    }
    assert ours.tensors == converted.tensors
    for name in ours.tensors:
        mine = values(ours, name)
        if kind == "eagle3" and name.endswith(("attn_q.weight", "attn_k.weight")):  # The converter interleaves halves.
            half = keys["eagle3.attention.key_length"] // 2
            mine = mine.reshape(-1, 2, half, mine.shape[1]).swapaxes(1, 2).reshape(mine.shape)
        np.testing.assert_array_equal(mine + np.arange(len(mine)) if name == "d2t" else mine, values(converted, name))


@pytest.mark.parametrize(
    ("changes", "causal", "pattern"),
    [
        ({"layer_types": [SLIDING, FULL]}, [True, False], [True, False]),
        ({"layer_types": [SLIDING, SLIDING]}, True, [True, True]),
        ({"layer_types": [FULL, FULL]}, False, None),
        ({"layer_types": [SLIDING, FULL], "is_causal": False}, False, [True, False]),
        ({"layer_types": None, "max_window_layers": 1}, [False, True], [False, True]),
        ({"layer_types": None, "use_sliding_window": False}, False, None),
    ],
)
def test_sliding_layers_are_causal_unless_the_file_says(changed, changes, causal, pattern):
    metadata = changed("dflash", 2, **changes).metadata
    assert metadata["dflash.attention.causal"] == causal
    assert metadata.get("dflash.attention.sliding_window_pattern") == pattern


@pytest.mark.parametrize(("kind", "causal"), [("dflash", True), ("dflash2", False)])
def test_speculators_layout_gives_the_same_keys_but_has_its_own_default_causality(changed, kind, causal):
    flat = changed(kind).metadata
    assert changed(kind, rewrite=as_speculators).metadata == flat | {
        "dflash.attention.causal": causal,
        "dflash.embedding_scale": 1,
    }


def test_specforge_nests_dsparks_settings(changed):
    def nest(config):
        own = ("target_layer_ids", "mask_token_id", "markov_rank", "enable_confidence_head")
        nested = {key: config.pop(key) for key in own}
        return config | {"dflash_config": nested}

    flat = changed("dspark").metadata
    assert changed("dspark", rewrite=nest).metadata == flat


def test_specforges_eagle_aux_layers_name_the_layer_that_a_state_left(changed):
    opened = changed("eagle3", 2, eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 29, 57]})
    assert opened.metadata["eagle3.target_layers"] == [2, 30, 58]


def test_dsparks_copy_of_a_whole_head_is_left_to_the_target(changed):
    folder = changed("dspark").path
    head = {"lm_head.weight": np.ones((512, 256), np.float32)}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    assert "output.weight" not in open_checkpoint(folder).tensors


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type 'rnn' is not supported"),
        ("dspark", {"mask_token_id": None}, "without mask_token_id"),
        ("dspark", {"target_layer_ids": []}, "without target_layer_ids"),
        ("dspark", {"target_layer_ids": [1, "late"]}, "target_layer_ids"),
        ("dflash", {"projector_type": "domino"}, "projector_type 'domino'"),
        ("dflash", {"rope_is_neox_style": False}, "rope_is_neox_style False"),
        ("dflash", {"layer_types": [FULL]}, "list of 1 for 2 layers"),
        ("dflash", {"dflash_config": [1]}, "Expected `object`"),
        ("dflash2", {"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ("eagle3", {"norm_output": True}, "norm_output True"),
        ("eagle3", {"num_hidden_layers": 4}, "drafter of 4 layers"),
        ("eagle3", {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changed, kind, changes, cause):
    with pytest.raises(CheckpointError, match=f"config.json.*{cause}"):
        changed(kind, **changes)


def test_a_pickled_mask_embedding_is_refused(changed, tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(CheckpointError, match=r"mask_embedding\.pt"):
        changed("dflash")
