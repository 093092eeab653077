"""Safetensors folders must look like what llama.cpp's converter makes of them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.models.tiny import FAMILIES, tiny_model
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.safetensors_model import INDEX_FILE
from tandem.workers.sources.opening import open_checkpoint


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("qwen3", 3).hf, tmp_path / "model")


def configure(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - without} | changes))
    return folder


def values(checkpoint, name):
    *rows, columns = checkpoint.tensors[name].shape
    return checkpoint.read(name, (0, rows[0] if rows else 1), (0, columns)).view(np.float32)


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: each for name, each in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("variant", [2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_keys_and_tensors_are_the_converters(family, variant):
    model = tiny_model(family, variant)
    ours, converted = open_checkpoint(model.hf), open_checkpoint(model.gguf)
    assert (ours.container, ours.architecture) == ("safetensors", converted.architecture)
    keys = {key: value for key, value in converted.metadata.items() if key.startswith(f"{family}.")}
    assert len(keys) >= 10
    assert {key: ours.metadata.get(key) for key in keys} == pytest.approx(keys)
    assert ours.tensors == converted.tensors
    head = keys[f"{family}.attention.key_length"]
    for name in ours.tensors:
        mine = values(ours, name)
        if family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):  # The converter interleaves halves.
            mine = mine.reshape(-1, 2, head // 2, mine.shape[1]).swapaxes(1, 2).reshape(mine.shape)
        np.testing.assert_allclose(mine, values(converted, name), rtol=1e-5 if name == "rope_freqs.weight" else 0)


def test_an_indexed_folder_equals_a_single_file_and_names_a_missing_one(folder):
    whole = open_checkpoint(tiny_model("qwen3", 3).hf)
    split_in_two(folder)
    second = folder / "model-00002-of-00002.safetensors"
    split = open_checkpoint(second)
    assert (split.path, split.tensors) == (folder, whole.tensors)
    assert all(np.array_equal(values(split, name), values(whole, name)) for name in whole.tensors)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"missing {second.name}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("newer", [0, 1])
def test_the_index_decides_between_two_copies_of_a_tensor(folder, newer):
    split_in_two(folder)
    parts, index = sorted(folder.glob("*.safetensors")), json.loads((folder / INDEX_FILE).read_text())
    for number, part in enumerate(parts):
        save_file(load_file(part) | {"model.norm.weight": np.full(4, number, np.float32)}, part)
    index["weight_map"]["model.norm.weight"] = parts[newer].name
    (folder / INDEX_FILE).write_text(json.dumps(index))
    assert values(open_checkpoint(folder), "output_norm.weight").tolist() == [[newer] * 4]


def test_an_index_cannot_point_outside_its_folder(folder):
    split_in_two(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other.safetensors"}}')
    with pytest.raises(CheckpointError, match="not a file beside it"):
        open_checkpoint(folder)


def test_a_stored_head_is_used_even_if_tied_and_an_unknown_tensor_keeps_its_name(folder):
    """transformers does not tie a head whose stored values differ from the embedding's."""
    tensors = load_file(folder / "model.safetensors")
    extra = {"lm_head.weight": -tensors["model.embed_tokens.weight"], "score.weight": np.ones(2, np.float16)}
    save_file(tensors | extra, folder / "model.safetensors")
    shown = open_checkpoint(folder).tensors
    assert {"token_embd.weight", "output.weight"} <= set(shown) and shown["score.weight"].type == "F16"


def test_hadamard_rotated_weights_are_refused_by_name(folder):
    (folder / "hadamard_packing.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"hadamard_packing\.json"):
        open_checkpoint(folder)


def test_keys_that_transformers_ignores_are_accepted(folder):
    extra = dict(unsloth_fixed=True, is_llama_config=True, rope_interleaved=False, use_mrope=False, is_causal=True)
    assert open_checkpoint(configure(folder, **extra)).architecture == "qwen3"


YARN = {"factor": 4, "original_max_position_embeddings": 1024, "beta_fast": 16}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e5, **YARN}},
        {"rope_theta": 500000, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": {"type": "yarn", **YARN}},
    ],
)
def test_every_spelling_of_rope_scaling_gives_the_same_keys(folder, rope):
    metadata = open_checkpoint(configure(folder, without={"rope_parameters"}, **rope)).metadata
    assert metadata["qwen3.rope.freq_base"] == 5e5
    assert {key.removeprefix("qwen3.rope.scaling."): metadata[key] for key in metadata if ".scaling." in key} == {
        "type": "yarn",
        "factor": 4,
        "original_context_length": 1024,
        "yarn_beta_fast": 16,
    }


def test_mistral_is_llama_with_a_context_no_longer_than_its_window(folder):
    def context(**changes):
        return open_checkpoint(configure(folder, **changes)).metadata["llama.context_length"]

    configure(folder, without={"use_sliding_window", "layer_types", "max_window_layers"}, model_type="mistral")
    assert open_checkpoint(folder).architecture == "llama"
    assert context(max_position_embeddings=32768, sliding_window=None) == 32768
    assert context(sliding_window=131072) == 32768
    assert context(without={"sliding_window"}) == 4096  # This is the default in transformers.
    assert context(layer_types=["full_attention", "sliding_attention"]) == 4096
    assert context(layer_types=["full_attention"]) == 32768


def test_an_unused_window_and_a_byte_order_mark_are_accepted(folder):
    config = configure(folder, without={"layer_types"}, sliding_window=64, max_window_layers=1) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert open_checkpoint(folder).architecture == "qwen3"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention"]}, "sliding-window"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "without a factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"is_causal": False}, "is_causal False"),
        ({"logit_scale": 0.5}, "logit_scale 0.5"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "RoPE parameter 'full_attention'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "extrapolation_factor": 0}}, "extrapolation_factor"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}, "scale_emb": 12}, "scale_emb"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 1e308}}, "factor"),
        ({"head_dim": 2**62, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "head_dim"),
        ({"head_dim": 2**30, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "which no model has"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8, "rope_theta": 1e-320}}, "rope_theta"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 1e-320}}, "below 1"),
        ({"tie_word_embeddings": False}, "no lm_head.weight"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(configure(folder, **changes))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: data[:100], "is truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("model.safetensors", lambda data: data.replace(b'"shape"', b'"shade"', 1), "is damaged"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"', 1), "not those of F16"),
        ("config.json", lambda data: data.replace(b",", b"", 1), "is not valid JSON"),
        ("config.json", lambda _: b"<html>", "is an HTML page"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(folder, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(CheckpointError, match=f"{file}.*{cause}"):
        open_checkpoint(folder)


def test_a_type_with_thousands_of_digits_is_refused(folder):
    header = json.dumps({"a": {"dtype": "F" + "9" * 5000, "shape": [1], "data_offsets": [0, 4]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(CheckpointError, match=r"model\.safetensors: a has 4 bytes"):
        open_checkpoint(folder)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"only pickled weights \(pytorch_model.bin\)"):
        open_checkpoint(folder)
