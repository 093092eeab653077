"""A flag overrides the model's file, and the file overrides the named program's defaults."""

import json
import re
import shlex
from types import SimpleNamespace

import gguf
import pytest
from transformers.generation.configuration_utils import GenerationConfig

from support.oracles import llama_cpp
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.config import ServerConfig
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.generation_config import request_defaults
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.sources.opening import open_checkpoint

LLAMA_CPP = dict(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, count_window=64, temperature_last=True)


@pytest.fixture
def gguf_with(tmp_path):
    def write(**settings):
        writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
        for name, value in settings.items():
            getattr(writer, f"add_sampling_{name}")(value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return open_checkpoint(tmp_path / "m.gguf")

    return write


@pytest.fixture
def folder_with(tmp_path):
    def write(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return SimpleNamespace(architecture="llama", container="safetensors", path=tmp_path, metadata={})

    return write


def sampling(line, checkpoint, **request):
    config = ServerConfig.parse(parse_command_line(shlex.split(line)).settings)
    fields = GenerationFields(**request).with_defaults(request_defaults(config, checkpoint))
    return fields.sampling(0, config.sampling_style)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("m", dict(temperature=1)),
        ("vllm serve m", dict(temperature=1)),
        ("ds4-server -m m", dict(temperature=1, min_p=0.05)),
        ("llama-server -m m", LLAMA_CPP),
        (
            "llama-server -m m --samplers penalties;dry;top_k;temperature",
            dict(temperature=0.8, top_k=40, count_window=64),
        ),
    ],
)
def test_a_line_without_sampling_flags_follows_its_program(gguf_with, line, meant):
    assert sampling(line, gguf_with()) == SamplingParams(**meant)


def test_llama_cpps_defaults_are_those_in_its_source(gguf_with):
    header = (llama_cpp.source() / "common/common.h").read_text().partition("struct common_params_sampling {")[2]
    names = ("temp", "top_k", "top_p", "min_p", "penalty_last_n")
    theirs = [float(re.search(rf" {name} += ([\d.]+)", header)[1]) for name in names]
    ours = sampling("llama-server -m m", gguf_with(), repeat_penalty=2)
    assert [ours.temperature, ours.top_k, ours.top_p, ours.min_p, ours.repeat_window] == theirs


def test_a_request_overrides_a_flag_which_overrides_the_gguf(gguf_with):
    model = gguf_with(temp=0.6, top_k=20, top_p=0.9, penalty_repeat=1.1, penalty_last_n=32)
    filed = dict(temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1, repeat_window=32)
    assert sampling("m", model) == SamplingParams(**filed)
    assert sampling("llama-server -m m --temp 0.3 --top-k 5", model, top_k=3) == SamplingParams(
        **LLAMA_CPP | filed | dict(temperature=0.3, top_k=3, count_window=32)
    )


def test_a_folders_generation_config_is_read_as_vllm_reads_it(folder_with, gguf_with):
    filed = dict(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
    model = folder_with(do_sample=True, eos_token_id=[1, 2], min_p=None, **filed)
    assert sampling("vllm serve m", model) == SamplingParams(**filed)
    assert sampling(f"vllm serve m --generation-config {model.path}", gguf_with(top_k=3)) == SamplingParams(**filed)
    assert sampling("vllm serve m --generation-config vllm", model) == SamplingParams(temperature=1)
    line = """vllm serve m --override-generation-config '{"repetition_penalty": 1.2}'"""
    assert sampling(line, model) == SamplingParams(**filed | dict(repetition_penalty=1.2))


def test_every_key_of_transformers_takes_effect_or_is_refused_or_cannot_change_the_answer(folder_with):
    harmless = {
        "describe the file or the output": r"_.*|transformers_version|output_.*|return_.*|num_return_sequences",
        "change only speed or rounding": r".*cache.*|.*compile.*|.*assistant.*|.*lookbehind|use_mtp|speculation_type"
        r"|prompt_lookup_.*|max_matching_.*|continuous_.*|low_memory|prefill_.*|renormalize_.*|remove_invalid_.*",
        "tune beam search, which is refused": "early_stopping|length_penalty|diversity_penalty|num_beam_groups",
        "are read with the tokenizer, or unused": r"(eos|bos|pad|decoder_start)_token_id",
        "are replaced by the server's own context length": "max_length",
    }
    plain, ignored = sampling("m", folder_with()), []
    for key in GenerationConfig().to_dict().keys() - {"max_new_tokens", "typical_p"}:
        value = {"do_sample": False, "top_p": 0.5, "min_p": 0.5}.get(key, 7)
        try:
            ignored += [key] * (sampling("m", folder_with(**{key: value})) == plain)
        except ConfigError as refusal:
            assert f"generation_config.json: {key} is not supported" in str(refusal)
    assert "use_cache" in ignored
    assert request_defaults(ServerConfig(model="m"), folder_with(typical_p=0.5))["typical_p"] == 0.5
    assert [key for key in ignored if not re.fullmatch("|".join(harmless.values()), key)] == []


def test_keys_that_vllm_ignores_are_accepted_under_vllm_or_with_neutral_values(folder_with):
    plain = SamplingParams(temperature=1)
    assert sampling("vllm serve m", folder_with(do_sample=False, suppress_tokens=[3], num_beams=4)) == plain
    assert sampling("m", folder_with(do_sample=True, suppress_tokens=[], num_beams=1, typical_p=1.0)) == plain
    assert sampling("m", folder_with(do_sample=False, temperature=0.7)).temperature == 0
    model = folder_with(suppress_tokens=[3])
    model.metadata["tokenizer.ggml.suppress_tokens"] = [3]  # The model itself then masks these logits.
    assert sampling("m", model) == plain


def test_three_flags_give_neutral_defaults_and_a_penalty_over_every_token(gguf_with):
    line = "llama-server -m m --generation-config none --sampling-style openai --repeat-last-n -1"
    given = sampling(line, gguf_with(top_k=20, mirostat=2), repeat_penalty=1.1)
    assert given == SamplingParams(temperature=1, repetition_penalty=1.1)


@pytest.mark.parametrize("settings", [dict(top_p=7.0), dict(mirostat=2), dict(sequence="min_p;adaptive_p")], ids=str)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(gguf_with, settings):
    with pytest.raises(ConfigError, match=rf"m\.gguf: general\.sampling\.{next(iter(settings))}.*--generation-config"):
        sampling("m", gguf_with(**settings))
