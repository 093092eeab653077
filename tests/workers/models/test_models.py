import json
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
import transformers

from support.engines.dequantised import largest_logprob_error
from support.engines.engine import complete, plan_for, request
from support.models.gguf_files import with_keys
from support.models.tiny import quantised, tiny_model, weights_of
from tandem.kernels.quant.formats import GGUF_FORMATS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.header import Header


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported; these are: llama"),
        ({"general.architecture": "dflash"}, {}, r"this is a drafter \(dflash\); give it to -md"),
        ({"qwen3.block_count": 99}, {}, "blk.4.attn_norm.weight is missing"),
        ({"qwen3.block_count": 2**31}, {}, "block_count is 2,147,483,648, which no model has"),
        ({"qwen3.context_length": 2**63}, {}, "context_length is 9,223,372,036,854,775,808, which no model has"),
        ({"qwen3.rope.freq_base": 2e-38, "qwen3.rope.scaling.factor": 2e-38}, {}, "frequencies are not all finite"),
        ({"qwen3.block_count": "four"}, {}, "block_count must be a positive whole number"),
        ({"qwen3.attention.head_count_kv": 5}, {}, "cannot share 5 KV heads"),
        ({"qwen3.feed_forward_length": 512}, {}, r"ffn_gate.weight has shape \[1280, 256\].*\[512, 256\]"),
        ({"qwen3.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
        ({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.yarn_beta_slow": 1e308}, {}, "fits float32"),
        ({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.freq_base": 1.0}, {}, "base above 1"),
        ({}, {"token_embd.weight": TensorInfo((), "F32")}, "token_embd.weight has no dimensions"),
        ({}, {"blk.0.attn_sinks.weight": TensorInfo((12,), "F32")}, "attn_sinks.weight belongs to a variant"),
        ({}, {"blk.1.ffn_up.weight": TensorInfo((1280, 256), "TQ1_0")}, "ffn_up.weight has type TQ1_0"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(metadata, tensors, cause):
    checkpoint = open_checkpoint(tiny_model("qwen3").gguf)
    checkpoint.metadata, checkpoint.tensors = {**checkpoint.metadata, **metadata}, {**checkpoint.tensors, **tensors}
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{cause}"):
        describe(checkpoint)


@pytest.mark.parametrize(
    "scaling",
    [
        dict(rope_type="linear", factor=2.0),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10240),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10240, truncate=False, beta_fast=16.0),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10240, attention_factor=1.5),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10240, attention_factor=0.9),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=10240, attn_factor=0.9, mscale=2.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("beside", [{}, {"original_max_position_embeddings": 512}], ids=str)
def test_rope_scaling_equals_transformers(scaling, beside, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3").hf, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= scaling
    (folder / "config.json").write_text(json.dumps(config | beside))
    expected = transformers.AutoModel.from_pretrained(folder).rotary_emb
    ours = read_rope(Header(open_checkpoint(folder)), interleaved=False)
    torch.testing.assert_close(ours.inv_freq, expected.inv_freq, rtol=1e-5, atol=0)
    assert ours.scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(("key", "value"), [("attn_factor", 0.8782488562869419), ("attention_factor", 1.5)])
def test_a_yarn_attn_factor_in_a_gguf_gives_transformers_log_probabilities(key, value, tmp_path):
    """The converter writes either key as `yarn_attn_factor`. The first is DeepSeek-R1-0528-Qwen3-8B's."""
    model, scaling = tiny_model("qwen3"), dict(factor=4.0, original_max_position_embeddings=10240)
    folder = shutil.copytree(model.hf, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= scaling | {"rope_type": "yarn", key: value}
    (folder / "config.json").write_text(json.dumps(config))
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 10240, "yarn_attn_factor": value}
    path = with_keys(model.gguf, tmp_path / "model.gguf", {f"qwen3.rope.scaling.{k}": v for k, v in keys.items()})
    weights = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
    assert largest_logprob_error(replace(model, hf=folder), path, weights) < 1e-3


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("cpu", dict(devices=3)),
        pytest.param("cuda", dict(devices=1), marks=pytest.mark.gpu),
        pytest.param("cuda", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_mix_of_every_type_agrees_with_transformers_on_the_dequantised_weights(kind, layout):
    """Its heads come in groups of 192 columns, so a tensor split cuts through blocks of 256."""
    model = tiny_model("qwen3")
    path = quantised(model, list(GGUF_FORMATS))
    assert {info.type for info in open_checkpoint(path).tensors.values()} == set(GGUF_FORMATS)
    error = largest_logprob_error(model, path, weights_of(path), kind=kind, **layout)
    assert error < (0.3 if kind == "cpu" else 0.03)  # The CPU rounds activations to 8 bits.


def test_the_start_up_check_covers_the_models_own_types_and_head_size():
    architecture = describe(open_checkpoint(quantised(tiny_model("llama"), ["Q8_0", "F16"])))
    checks = architecture.checks(EngineConfig(parallel=1, prefill_chunk=1, cache_type="q4_0"))
    named = {(each.function.__name__, *each.arguments) for each in checks}
    assert {each[1] for each in named if each[0] == "check_matmul"} == {"Q8_0", "F16"}
    assert {("check_attention", 64, True, "q4_0", (0, True, 0)), ("check_sampling",)} < named


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_q8_0_cache_stays_close_to_transformers_in_half_the_bytes(kind):
    model = tiny_model("qwen3")
    half, small = (plan_for(model.gguf, kind=kind, limits=dict(cache_type=name)) for name in ("f16", "q8_0"))
    assert small.shards[0].cache_bytes == half.shards[0].cache_bytes * 34 // 64
    with StandaloneEngine(small) as engine:
        completions = complete(engine, [request(case.prompt, logprobs=0) for case in model.cases])
    for case, completion in zip(model.cases, completions, strict=True):
        assert completion.tokens == case.tokens
        assert [each.chosen for each in completion.logprobs] == pytest.approx(case.logprobs, abs=0.1)
