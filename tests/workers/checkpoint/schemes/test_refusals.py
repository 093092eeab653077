"""A quantised folder plans from its header, and a wrong one is refused with its file and the cause."""

import os

import numpy as np
import pytest

from support.engines.engine import plan_for
from support.models.quantised_headers import SCHEMES, described, write_folder
from support.models.tiny import tiny_model
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.models import Models
from tandem.workers.checkpoint import storage
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

Q = "model.layers.0.self_attn.q_proj"  # It has 768 rows and 256 columns.


@pytest.fixture
def folder(tmp_path):
    def write(scheme, settings=None, changed=None, values=None, family="qwen3"):
        """`settings` changes the quantization_config, and `changed` the tensors of Q. None removes a tensor."""
        config, tensors = described(tiny_model(family).hf, scheme)
        config["quantization_config"] = config["quantization_config"] | (settings or {})
        tensors |= {f"{Q}.{suffix}": each for suffix, each in (changed or {}).items()}
        values = {f"{Q}.{suffix}": each for suffix, each in (values or {}).items()}
        return write_folder(tmp_path, config, {name: each for name, each in tensors.items() if each}, values)

    return write


def refusal(action):
    with pytest.raises(CheckpointError) as caught:
        action()
    return str(caught.value)


def group(**weights):
    return {"config_groups": {"group_0": dict(targets=["Linear"], weights=weights)}}


@pytest.mark.parametrize("family", ["qwen3", "qwen3moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_plan_reads_no_tensor_and_counts_quantised_bytes(folder, scheme, family, monkeypatch):
    path = folder(scheme, family=family)
    monkeypatch.setattr(storage, "_copy_from_file", None)
    size = (path / "model.safetensors").stat().st_size
    assert plan_for(path).shards[0].weight_bytes == pytest.approx(size, rel=0.13)


@pytest.mark.parametrize(
    ("scheme", "settings", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported; fp8, "),
        ("awq", {"version": "GEMV"}, "the AWQ version 'gemv'"),
        ("awq", {"bits": 8}, "8-bit AWQ"),
        ("gptq", {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {"dynamic": {".*mlp.*": {"bits": 2}}}, "2-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, "the GPTQ format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "GPTQ with a rotation"),
        ("gptq", {"group_size": "wide"}, "the gptq quantisation config is invalid: Expected `int`"),
        ("fp8", {"fmt": "e5m2"}, "FP8 with fmt 'e5m2'"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's quant_algo 'NVFP4_AWQ'"),
        ("w4a16", {"format": "marlin-24"}, "the compressed-tensors format 'marlin-24'"),
        ("w4a16", group(num_bits=6, group_size=32), "compressed-tensors' 6-bit int in groups of 32"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "the sparsity format 'sparse-24-bitmask'"),
        (
            "w4a16",
            {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "a transform_config that rotates activations",
        ),
    ],
)
def test_another_scheme_is_refused_by_name(folder, scheme, settings, cause):
    path = folder(scheme, settings)
    assert f"{path}/config.json: {cause}" in refusal(lambda: open_checkpoint(path))


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [
        ("fp8", "weight_scale_inv"),
        ("w4a16", "weight_scale"),
        ("w4a16", "weight_zero_point"),
        ("w4a16", "weight_packed"),
        ("w8a8", "weight_scale"),
        ("nvfp4", "weight_global_scale"),
        ("modelopt", "weight_scale_2"),
        ("awq", "scales"),
        ("awq", "qzeros"),
        ("gptq", "g_idx"),
    ],
)
def test_a_missing_tensor_is_named(folder, scheme, suffix):
    path = folder(scheme, changed={suffix: None})
    assert f"{path}/model.safetensors: {Q}.{suffix} is missing" in refusal(lambda: open_checkpoint(path))


@pytest.mark.parametrize(
    ("scheme", "settings", "changed", "cause"),
    [
        ("fp8", {"weight_block_size": [64, 64]}, {}, "but FP8 in tiles of 64 by 64 (config.json) calls for"),
        ("fp8", {}, {"weight": ("F8_E5M2", 768, 256)}, f"{Q}.weight has type F8_E5M2, but"),
        ("fp8", {}, {"weight": ("BF16", 768, 256)}, f"{Q}.weight has type BF16, but"),
        ("w4a16", group(num_bits=4, group_size=128), {}, "but 4-bit int in groups of 128 (config.json) calls for"),
        ("w4a16", group(num_bits=8, group_size=32), {}, "but 8-bit int in groups of 32 (config.json) calls for"),
        ("awq", {"quant_method": "gptq"}, {}, "but 4-bit GPTQ in groups of 64 (config.json) calls for"),
        ("gptq", {"quant_method": "fp8"}, {}, "weight is missing, though FP8 with one scale a matrix (config.json)"),
        ("modelopt", {"quant_algo": "FP8"}, {}, "weight has type U8, but FP8 (config.json) calls for F8_E4M3"),
        ("modelopt", {}, {"pre_quant_scale": ("F32", 256)}, "pre_quant_scale is there, but NVFP4 (config.json) has"),
        ("modelopt", {"quant_algo": None}, {}, "is quantised, but config.json has no quantization_config that says"),
        ("w8a8", {}, {"weight": ("I8", 768, 250)}, "has 250 columns, and only multiples of 32 are supported"),
        ("nvfp4", {}, {"weight_packed": ("U8", 768, 48)}, "has 96 columns, and NVFP4 is supported only for"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors(folder, scheme, settings, changed, cause):
    path = folder(scheme, settings, changed)
    message = refusal(lambda: open_checkpoint(path))
    assert message.startswith(f"{path}/model.safetensors: model.layers.0.") and cause in message


def test_a_truncated_part(folder):
    path = folder("awq") / "model.safetensors"
    os.truncate(path, path.stat().st_size - 5000)
    assert f"{path} is truncated" in refusal(lambda: open_checkpoint(path))


@pytest.mark.parametrize(
    ("scheme", "settings", "values", "cause"),
    [
        ("fp8", {}, {"weight_scale_inv": np.float32([1, np.nan])}, "weight_scale_inv holds a scale that is not"),
        ("modelopt", {}, {"weight_scale": np.uint8([56, 127])}, "weight_scale holds a scale that is negative or not"),
        ("nvfp4", {}, {}, "weight_global_scale is zero"),
        ("gptq", {}, {}, "g_idx does not put 64 columns in each group"),
        ("gptq", {"desc_act": False}, {"g_idx": np.arange(256, dtype="<i4") % 4}, "g_idx is in activation order, but"),
    ],
)
def test_values_that_cannot_be_right_are_refused_as_they_are_read(folder, scheme, settings, values, cause):
    path = folder(scheme, settings, values=values)
    checkpoint = open_checkpoint(path)

    def read():
        checkpoint.read("blk.0.attn_q.weight", (0, 768), (0, 256))
        checkpoint.read("blk.0.attn_q.scale", (0, 1), (0, 1))

    message = refusal(read)
    assert message.startswith(f"{path}/model.safetensors") and f"{Q}.{cause}" in message


def test_targets_tell_four_bits_from_half_as_many_columns_of_eight(folder):
    def settings(target):
        four = dict(targets=["Linear"], weights=dict(num_bits=4, group_size=64))
        eight = dict(targets=[target], weights=dict(num_bits=8, group_size=32))
        return {"config_groups": SCHEMES["w4a16"][0]["config_groups"] | {"four": four, "eight": eight}}

    eight = dict(weight_packed=("I32", 768, 64), weight_scale=("BF16", 768, 8), weight_zero_point=None)
    for target, kind in (("re:.*q_proj$", "INT8_G32"), (Q, "INT8_G32"), ("re:.*k_proj$", "INT4_G64")):
        assert open_checkpoint(folder("w4a16", settings(target), eight)).tensors["blk.0.attn_q.weight"].type == kind
    assert "too many repeats" in refusal(lambda: open_checkpoint(folder("w4a16", settings("re:(.*)*x"), eight)))


def with_autogptqs_biases(tensors):
    biases = {name.replace("qweight", "bias"): ("F16", each[2]) for name, each in tensors.items() if "qweight" in name}
    return tensors | biases


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_scales_of_activations_and_autogptqs_empty_biases_are_left_out(tmp_path, family):
    config, tensors = described(tiny_model(family).hf, "gptq")
    before = open_checkpoint(write_folder(tmp_path, config, tensors)).tensors
    at = "model.layers.0."
    tensors |= {f"{at}self_attn.k_scale": ("F32",), f"{at}self_attn.v_proj.v_scale": ("F32",)}
    after = open_checkpoint(write_folder(tmp_path, config, with_autogptqs_biases(tensors))).tensors
    assert after.keys() == before.keys() and ("blk.0.attn_q.bias" in after) == (family == "qwen2")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_gptq_bias_that_the_config_calls_for_is_never_dropped(tmp_path, wrapped):
    config, tensors = described(tiny_model("qwen35" if wrapped else "llama").hf, "gptq")
    config["attention_bias"] = True
    if wrapped:
        config = dict(model_type="qwen3_5", text_config=config)
    kept = open_checkpoint(write_folder(tmp_path, config, with_autogptqs_biases(tensors))).tensors
    assert {name.split(".")[2] for name in kept if name.endswith(".bias")} >= {"attn_q", "attn_v", "attn_output"}


def test_the_quantization_flag_must_name_what_is_stored(folder):
    plain, awq = tiny_model("qwen3"), folder("awq")
    for model, name in ((awq, "AWQ_Marlin"), (awq, "moe_wna16"), (plain.gguf, "gguf"), (plain.hf, "None")):
        Models(Config(model=str(model), quantization=name))
    for model, stored in ((awq, "stored as awq"), (plain.gguf, "stored as gguf"), (plain.hf, "not quantised")):
        with pytest.raises(ConfigError, match=f"--quantization fp8: weights are served as stored, and .* is {stored}"):
            Models(Config(model=str(model), quantization="fp8"))


def test_an_mlps_activation_order_needs_no_gather_before_down(folder):
    ordered = {name.split(".")[2] for name in open_checkpoint(folder("gptq")).tensors if name.endswith("column_order")}
    assert ordered == {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"}
