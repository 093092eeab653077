"""A GGUF in another converter's layout must show the same model as llama.cpp's default file of the same weights."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from support.draft_models.drafters import with_mtp
from support.engines.engine import complete, request, start_engine
from support.engines.matching import assert_matches_transformers
from support.models.gguf_files import with_keys, write_gguf
from support.models.tiny import tiny_model
from support.oracles import llama_cpp, ollama
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.checkpoint.gguf_ollama import in_llama_cpp_names
from tandem.workers.draft_models.registry import describe_drafter
from tandem.workers.models.registry import describe
from tandem.workers.sources.locate import locate
from tandem.workers.sources.opening import open_checkpoint

ONE = np.ones(1, np.float32)


def edited(source, path, edit):
    """Copy an F32 file after `edit(keys, tensors)` has changed it."""
    reader = gguf.GGUFReader(source)
    keys = dict(open_checkpoint(source).metadata)
    tensors = {each.name: each.data for each in reader.tensors}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    edit(keys, tensors)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values(checkpoint):
    def read(name, info):
        rows = int(np.prod(info.shape[:-1]))
        return views.decode(checkpoint.read(name, (0, rows), (0, info.shape[-1])), info.type).reshape(info.shape)

    return {name: read(name, info) for name, info in checkpoint.tensors.items()}


def assert_same_model(path, default):
    ours, expected = open_checkpoint(path), open_checkpoint(default)
    assert ours.tensors == expected.tensors
    np.testing.assert_equal(values(ours), values(expected))
    assert [type(each) for each in describe(ours).sublayers] == [type(each) for each in describe(expected).sublayers]


def fuse_qkv(keys, tensors):
    for name in [name for name in tensors if ".attn_v." in name]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen35", "gemma4"])
def test_a_fused_qkv_and_the_scales_of_an_fp8_cache_change_nothing(family, tmp_path):
    def edit(keys, tensors):
        fuse_qkv(keys, tensors)
        tensors |= {"blk.3.attn_k.k_scale": ONE, "blk.3.attn_v.v_scale": ONE}

    default = tiny_model(family).gguf
    assert_same_model(edited(default, tmp_path / "fused.gguf", edit), default)


def test_each_part_of_a_fused_qkv_keeps_its_scale(tmp_path):
    rows = np.arange(8 * 36, dtype=np.uint8).reshape(8, 36)
    tensors = {
        "blk.0.attn_qkv.weight": ("NVFP4", rows),
        "blk.0.attn_qkv.scale": ("F32", (3 * ONE).view(np.uint8)),
        "blk.0.attn_output.weight": ("F32", np.zeros((64, 16), np.uint8)),
    }
    keys = {"llama.attention.head_count": 2, "llama.attention.head_count_kv": 1}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", keys, tensors))
    for part, expected in zip("qkv", np.split(rows, [4, 6]), strict=True):
        assert (checkpoint.read(f"blk.0.attn_{part}.weight", (0, len(expected)), (0, 64)) == expected).all()
        assert checkpoint.read(f"blk.0.attn_{part}.scale", (0, 1), (0, 1)).view(np.float32) == 3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors, qkv: tensors.update({"blk.0.attn_qkv.weight": qkv[:-32]}), r"attn_q.weight has shape"),
        (lambda tensors, qkv: tensors.update({"blk.0.attn_qkv.weight": qkv[:32]}), r"attn_q.weight is missing"),
        (lambda tensors, qkv: tensors.update({"blk.0.attn_k.weight": qkv}), r"attn_q.weight is missing"),
    ],
)
def test_a_fused_qkv_that_does_not_fit_is_refused(edit, cause, tmp_path):
    def both(keys, tensors):
        fuse_qkv(keys, tensors)
        edit(tensors, tensors["blk.0.attn_qkv.weight"])

    with pytest.raises(CheckpointError, match=f"m.gguf: .*{cause}"):
        describe(open_checkpoint(edited(tiny_model("qwen3", 2).gguf, tmp_path / "m.gguf", both)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen35"])
def test_the_converters_own_fused_qkv_matches_transformers(family, tmp_path):
    model, source, path = tiny_model(family), llama_cpp.source(), tmp_path / "fused.gguf"
    script = (
        f"import runpy, sys; sys.path[:0] = ['{source}', '{source}/gguf-py']; import conversion.base as base;"
        f"base.TextModel.get_vocab_base_pre = lambda *_: '{family}';"
        f"runpy.run_path('{source}/convert_hf_to_gguf.py', run_name='__main__')"
    )
    flags = ["--fuse-qkv", "--outtype", "f32", "--outfile", path, *["--no-mtp"] * (family == "qwen35")]
    subprocess.run([sys.executable, "-P", "-c", script, model.hf, *flags], check=True)
    assert "blk.3.attn_qkv.weight" in {each.name for each in gguf.GGUFReader(path).tensors}
    assert_matches_transformers(model, path, devices=2)


def test_the_header_knows_types_that_are_newer_than_the_gguf_package(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("w", np.zeros(3 * 36, np.int8), raw_shape=(3, 128), raw_dtype=42)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    assert checkpoint.tensors == {"w": TensorInfo((3, 128), "Q2_0")}
    assert checkpoint.read("w", (0, 3), (0, 128)).shape == (3, 36)


def test_ollamas_qwen35_keys_and_names(tmp_path):
    def edit(keys, tensors):
        del keys["qwen35.full_attention_interval"]
        keys.pop("qwen35.attention.recurrent_layers", None)
        keys["qwen35.attention.head_count_kv"] = [0, keys["qwen35.attention.head_count_kv"], 0]
        keys["qwen35.rope.dimension_sections"] = keys["qwen35.rope.dimension_sections"][:3]
        keys |= {"qwen35.ssm.v_head_reordered": True, "qwen35.vision.block_count": 1}
        tensors |= {name[:-5]: tensors.pop(name) for name in list(tensors) if name.endswith("ssm_dt.bias")}
        tensors |= {"v.blk.0.attn_q.weight": ONE, "mm.0.weight": ONE}

    default = tiny_model("qwen35", 1).gguf
    assert_same_model(edited(default, tmp_path / "sha256-0", edit), default)


def test_ollamas_gemma4_keys_and_names(tmp_path):
    def edit(keys, tensors):
        del keys["gemma4.expert_feed_forward_length"], keys["tokenizer.chat_template"]
        keys |= {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.pre": "gemma4",
            "tokenizer.ggml.eos_token_ids": [1, 9],
        }
        for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
            tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
        tensors |= dict.fromkeys(["a.conv1d.0.weight", "v.patch_embd.weight", "model.vision_tower.std_bias"], ONE)

    default = tiny_model("gemma4moe").gguf
    path = edited(default, tmp_path / "sha256-0", edit)
    assert_same_model(path, default)
    ours, expected = load_tokenizer(open_checkpoint(path)), load_tokenizer(open_checkpoint(default))
    assert ours.encode("a bad\n\nidea", add_special=True) == expected.encode("a bad\n\nidea", add_special=True)
    assert ours.stop_tokens == expected.stop_tokens | {9}


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_a_pre_tokenizer_that_ollama_leaves_unnamed_is_the_familys(name):
    real = open_checkpoint(llama_cpp.vocabulary(name)).metadata
    assert in_llama_cpp_names({**real, "tokenizer.ggml.pre": "default"}, {})[0] == real


def test_ollamas_key_for_normalised_expert_weights_is_read(tmp_path):
    def opened(value):
        return open_checkpoint(with_keys(default, tmp_path / "blob", {"qwen3moe.norm_top_k_prob": value}))

    default = tiny_model("qwen3moe", 2).gguf
    assert describe(opened(True)).layers
    with pytest.raises(CheckpointError, match="expert_weights_norm' = False is not supported"):
        describe(opened(False))


@pytest.mark.external
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen35", "qwen35moe", "gemma4", "gemma4moe"])
def test_a_model_that_ollama_converts_matches_transformers(family, tmp_path, monkeypatch):
    model = with_mtp(tiny_model(family)) if family.startswith("qwen35") else tiny_model(family)
    store, _ = ollama.create(tmp_path, {"tiny": f"FROM {ollama.as_released(model.hf, tmp_path / 'hf')}"})
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    with start_engine(path := locate("tiny"), devices=2) as engine:
        completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=0) for case in model.cases])
    for case, completion in zip(model.cases, completions, strict=True):
        assert completion.tokens == case.tokens
        # Ollama rounds the matrices to half precision, so a near tie between two experts may go the other way.
        error = np.abs(np.array([each.chosen for each in completion.logprobs]) - case.logprobs).max()
        assert error < (0.1 if "moe" in family else 0.03)
    ours, theirs = values(checkpoint := open_checkpoint(path)), values(open_checkpoint(model.gguf))
    for name in ours.keys() & theirs.keys():
        np.testing.assert_allclose(ours[name].ravel(), theirs[name].ravel(), rtol=1e-3, atol=1e-6, err_msg=name)
    if family.startswith("qwen35"):
        drafter = describe_drafter(describe(checkpoint), None, "draft-mtp")
        assert {name for name in drafter.architecture.checkpoint.tensors if "exps" not in name} <= theirs.keys()
