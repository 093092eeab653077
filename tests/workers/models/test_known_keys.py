"""Every key of a model's file is read, known to be harmless, or refused. The lists are held against others' own."""

import dataclasses
import re

import gguf
import pytest
import transformers
from transformers.modeling_rope_utils import RopeParameters

from support.draft_models.deepseek_drafters import deepseek_drafter
from support.draft_models.drafters import tiny_assistant, tiny_drafter, with_mtp
from support.models.deepseek import tiny_deepseek
from support.models.flash_next import tiny_flash_next
from support.models.gguf_files import with_keys
from support.models.tiny import tiny_model
from support.oracles import llama_cpp
from tandem.workers.checkpoint import hf_keys
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.hf_config import READ_KEYS, READ_ROPE_KEYS
from tandem.workers.draft_models import registry
from tandem.workers.draft_models.known_keys import KEYS
from tandem.workers.models.known_keys import REFUSED_PREFIXES, refuse_unknown_keys
from tandem.workers.models.registry import FAMILIES, HF_TYPES, describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.header import Header

# llama.cpp reads these for every family, but uses them only for other families.
FOR_OTHERS = ("features_length", "posnet.", "convnext.", "decision.")


def llama_cpp_keys():
    """Return each LLM_KV constant's key. `%s` stands for the family."""
    return dict(re.findall(r'\{ (LLM_KV_\w+), +"([^"]+)"', (llama_cpp.source() / "src/llama-arch.cpp").read_text()))


def gguf_package_keys():
    groups = [each for each in vars(gguf.Keys).values() if isinstance(each, type)]
    keys = (value for group in groups for name, value in vars(group).items() if name.isupper())
    return {key.replace("{arch}", "%s") for key in keys if isinstance(key, str)}


def changed(path, keys):
    checkpoint = open_checkpoint(path)
    checkpoint.metadata = {**checkpoint.metadata, **keys}
    return checkpoint


def files_of(family):
    """Return pairs of a target, and a drafter or None."""
    if family == "deepseek4":
        return [(tiny_deepseek().gguf, None)]
    if family == "qwen4exp":
        return [(tiny_flash_next().gguf, None)]
    if family in FAMILIES:
        return [(tiny_model({"gemma4": "gemma4moe", "gpt-oss": "gptoss"}.get(family, family)).gguf, None)]
    if family == "gemma4-assistant":
        return [(tiny_model("gemma4moe").gguf, tiny_assistant(tiny_model("gemma4moe")).gguf)]
    target, kinds = tiny_model("qwen35"), ("dflash2", "dspark") if family == "dflash" else ("eagle3",)
    return [(target.gguf, tiny_drafter(kind, target).gguf) for kind in kinds]


def read(target, drafter, keys, monkeypatch):
    """Describes the drafter, or without one the target, as if its file had these keys too."""
    if drafter is None:
        return describe(changed(target, keys))
    monkeypatch.setattr(registry, "open_checkpoint", lambda path: changed(path, keys))
    return registry.describe_drafter(describe(open_checkpoint(target)), drafter, None)


@pytest.mark.parametrize("family", KEYS)
def test_every_key_that_llama_cpp_reads_for_a_family_is_listed(family):
    source, names, ours = llama_cpp.source() / "src", llama_cpp_keys(), KEYS[family]
    shared = re.search(r"::load_hparams\(.*?\n}", (source / "llama-model.cpp").read_text(), re.DOTALL)[0]
    file = "openai-moe.cpp" if family == "gpt-oss" else f"{family}.cpp"
    constants = re.findall(r"LLM_KV_\w+", shared + (source / "models" / file).read_text())
    theirs = {names[each].removeprefix("%s.") for each in constants if names[each].startswith("%s.")}
    assert {"block_count", "attention.layer_norm_rms_epsilon"} < theirs
    unlisted = {key for key in theirs if not ours.takes_any_value(key) and key not in ours.neutral}
    # DeepSeek-V4 has no linear scaling. Only Gemma 4 has a second size of heads.
    refused = (*FOR_OTHERS, *["rope.scale_linear"] * (family == "deepseek4"))
    assert {key for key in unlisted if not key.startswith(refused) and not key.endswith("_swa")} == set()


def test_every_key_outside_a_familys_name_is_descriptive_or_refused():
    descriptive = ("%s.", "general.", "split.", "tokenizer.", "imatrix.", "clip.", "diffusion.")
    keys = {*llama_cpp_keys().values(), *gguf_package_keys()}
    assert "prism.hadamard.version" in keys
    assert {key for key in keys if not key.startswith(descriptive + REFUSED_PREFIXES)} == set()


@pytest.mark.parametrize("family", KEYS)
def test_each_of_llama_cpps_keys_is_read_harmless_or_refused_by_name(family, monkeypatch):
    (target, drafter), *_ = files_of(family)
    keys = {key.replace("%s", family) for key in {*llama_cpp_keys().values(), *gguf_package_keys()}}
    own = {key for key in keys if key.startswith(f"{family}.")}
    unknown = {key for key in own if not KEYS[family].takes_any_value(key.partition(".")[2])}
    assert len(unknown) > 100
    for key in unknown | {key for key in keys if key.startswith("prism.hadamard.")}:
        with pytest.raises(CheckpointError, match=re.escape(key)):
            read(target, drafter, {key: 7}, monkeypatch)


@pytest.mark.parametrize("family", KEYS)
def test_the_keys_that_are_listed_as_read_are_read(family, monkeypatch):
    asked, setting = set(), Header.setting

    def record(header, key, default=None):
        asked.update([key] * (header.checkpoint.architecture == family))
        return setting(header, key, default)

    monkeypatch.setattr(Header, "setting", record)
    yarn = {f"{family}.rope.scaling.type": "yarn", f"{family}.rope.scaling.factor": 2.0}
    for target, drafter in files_of(family):
        read(target, drafter, yarn, monkeypatch)
    # These files list their recurrent layers, and an assistant has its target's KV heads.
    unneeded = {"attention.head_count_kv"} if family == "gemma4-assistant" else {"full_attention_interval"}
    assert set(KEYS[family].read.split()) - asked <= unneeded


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"llama.expert_count": 0, "llama.expert_used_count": 0, "llama.rope.scaling.finetuned": True}),
        ("llama", {"llama.tensor_data_layout": "Meta AI original pth", "llama.attention.sliding_window": 131072}),
        ("qwen2", {"qwen2.use_parallel_residual": True, "qwen2.pooling_type": 0, "qwen2.attention.causal": True}),
        ("qwen3", {"quantize.imatrix.file": "imatrix.dat", "mradermacher.quantize_version": "2", "general.tags": []}),
        ("qwen3moe", {"qwen3moe.expert_shared_feed_forward_length": 0, "general.quantized_by": "Unsloth"}),
        ("qwen35", {"qwen35.ssm.v_head_reordered": True, "qwen35.vision.block_count": 27, "qwen35.mrope_sections": []}),
        ("deepseek4", {"deepseek4.expert_group_count": 0, "deepseek4.checkpoint_variant": "vision-exp"}),
    ],
)
def test_harmless_keys_of_published_files_are_accepted(family, keys):
    ((target, _),) = files_of(family)
    assert describe(changed(target, keys)).layers


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "llama.attention.sliding_window", 4096),
        ("llama", "llama.attention.rope_pattern", [True, True, True, False]),
        ("llama", "tokenizer.ggml.normalizer.lowercase", True),
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.a_key_of_next_year", 0),
        ("qwen3moe", "qwen3moe.expert_weights_norm", False),
        ("qwen35", "qwen35.ssm.v_head_reordered", False),
    ],
)
def test_a_value_that_changes_the_arithmetic_is_refused_by_name(family, key, value):
    with pytest.raises(CheckpointError, match=re.escape(key)):
        describe(changed(tiny_model(family).gguf, {key: value}))


def test_an_unknown_key_in_an_mtp_file_or_a_ds4_drafter_is_refused(monkeypatch):
    qwen, deepseek = with_mtp(tiny_model("qwen35")).gguf, tiny_deepseek().gguf
    with pytest.raises(CheckpointError, match=r"prism\.hadamard\.version"):
        monkeypatch.setattr(registry, "open_checkpoint", lambda path: changed(path, {"prism.hadamard.version": 1}))
        registry.describe_drafter(describe(open_checkpoint(qwen)), qwen, "draft-mtp")
    for kind in ("mtp", "dspark"):
        assert read(deepseek, deepseek_drafter(kind, "ds4"), {}, monkeypatch)
        with pytest.raises(CheckpointError, match=r"deepseek4\.expert_group_count"):
            read(deepseek, deepseek_drafter(kind, "ds4"), {"deepseek4.expert_group_count": 8}, monkeypatch)


def test_a_hadamard_rotated_file_is_refused_by_name(tmp_path):
    path = with_keys(tiny_model("qwen3").gguf, tmp_path / "model.gguf", {"prism.hadamard.version": 1})
    with pytest.raises(CheckpointError, match=r"model\.gguf: the key 'prism\.hadamard\.version' = 1 is not supported"):
        describe(open_checkpoint(path))


@pytest.mark.parametrize("model_type", HF_TYPES)
def test_every_key_of_transformers_config_class_is_listed(model_type):
    assistant = dict(text_config=dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0))
    config = transformers.AutoConfig.for_model(model_type, **assistant if model_type == "gemma4_assistant" else {})
    theirs = {*(each.name for each in dataclasses.fields(config)), *config.to_dict(), *config.attribute_map.values()}
    assert theirs & {"hidden_size", "text_config"}
    own = HF_TYPES[model_type].read_keys | set(HF_TYPES[model_type].neutral_keys)
    assert theirs - own - READ_KEYS - hf_keys.HARMLESS - set(hf_keys.NEUTRAL) == set()


def test_every_rope_parameter_is_listed_except_longropes():
    listed = READ_ROPE_KEYS | hf_keys.HARMLESS_ROPE | set(hf_keys.NEUTRAL_ROPE)
    assert set(RopeParameters.__annotations__) - listed == {"short_factor", "long_factor"}


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "deepseek-coder", "qwen2", "qwen35", "gemma-4"])
def test_the_keys_of_real_models_are_accepted(name):
    """llama.cpp's test vocabularies keep all the keys of the files that they were cut from."""
    checkpoint = open_checkpoint(llama_cpp.vocabulary(name))
    assert f"{checkpoint.architecture}.block_count" in checkpoint.metadata
    refuse_unknown_keys(checkpoint, checkpoint.architecture, KEYS[checkpoint.architecture])
