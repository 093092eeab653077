"""Checks token ids against llama.cpp's own cases, sentencepiece and transformers."""

import functools
import itertools
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from support.models.gguf_files import write_gguf
from support.models.tiny import tiny_model
from support.oracles import llama_cpp
from tandem.cluster.text.tokenizer.gguf_vocabulary import gguf_vocabulary
from tandem.cluster.text.tokenizer.tokenizer import check_same_vocabulary, load_tokenizer
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

NAMES = ("llama-bpe", "llama-spm", "qwen2", "qwen35")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@functools.cache
def checkpoint(name):
    return open_checkpoint(llama_cpp.vocabulary(name))


@functools.cache
def tokenizer(name):
    return load_tokenizer(checkpoint(name))


def small(tmp_path, **changes):
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab", "<x>", "<t>", "[PAD5]"], "merges": ["a b"]}
    keys |= {"token_type": [1, 1, 1, 3, 4, 5]} | changes
    present = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return load_tokenizer(open_checkpoint(write_gguf(tmp_path / "small.gguf", present)))


@pytest.mark.parametrize("name", [*NAMES, "gpt-2", "refact"])
def test_ids_are_llama_cpps(name):
    cases = llama_cpp.tokenizer_cases(name)
    assert len(cases) > 40
    for text, tokens in cases:
        assert tokenizer(name).encode(text, add_special=False, parse_special=False) == tokens
        assert tokenizer(name).decode(tokens) == text


@functools.cache
def sentence_piece():
    metadata, model = checkpoint("llama-spm").metadata, sentencepiece_model_pb2.ModelProto()
    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())


@seeded
@given(
    st.lists(st.text(max_size=4) | st.builds(str.__mul__, st.sampled_from([*" \n-=.*ae0", "the"]), st.integers(1, 70)))
)
def test_rebuilt_merges_agree_with_sentencepiece(runs):
    text = "".join(runs)
    assert tokenizer("llama-spm").encode(text, add_special=False, parse_special=False) == sentence_piece().encode(text)


@pytest.mark.parametrize("name", NAMES)
@seeded
@given(runs=st.lists(st.lists(st.integers(0, 300) | st.integers(0, 152000), max_size=4)), keep=st.booleans())
def test_a_stream_cut_anywhere_gives_the_text_of_all_its_bytes(name, runs, keep):
    tokens = list(itertools.chain(*runs))
    stream = tokenizer(name).detokenizer(keep_special=keep)
    assert "".join(map(stream.push, runs)) + stream.finish() == tokenizer(name).decode(tokens, keep_special=keep)
    stream = tokenizer(name).detokenizer(keep_special=True, continues_prompt=True)
    whole = b"".join(map(tokenizer(name).token_bytes, tokens)).decode(errors="replace")
    assert "".join(map(stream.push, runs)) + stream.finish() == whole


def test_a_stream_holds_back_half_a_character_and_keeps_a_continuations_space():
    spm = tokenizer("llama-spm")
    tokens = spm.encode("Hi🦙", add_special=True)
    stream = spm.detokenizer()
    assert [stream.push([token]) for token in tokens] == ["", "Hi", "", "", "", "🦙"]
    assert spm.detokenizer(continues_prompt=True).push(tokens) == " Hi🦙"


@pytest.mark.parametrize(
    ("name", "first", "stops"),
    [("llama-bpe", [128000], {128001, 128009}), ("llama-spm", [1], {2}), ("qwen2", [], {151643, 151645})],
)
def test_bos_and_stop_tokens(name, first, stops):
    assert tokenizer(name).encode("", add_special=True) == first
    assert tokenizer(name).stop_tokens == stops


def test_control_tokens_are_parsed_and_shown_only_on_request(tmp_path):
    qwen, text = tokenizer("qwen2"), "a<|im_end|><|im_start|>"
    assert qwen.encode(text, add_special=False) == [64, 151645, 151644]
    assert qwen.decode(qwen.encode(text, add_special=False, parse_special=False)) == text
    made = small(tmp_path)
    assert made.encode("ab<t>", add_special=False, parse_special=False) == [2, 4]
    assert made.decode([2, 3, 4, 5, 99]) == "ab<t>"
    assert made.decode([2, 3, 4, 5, 99], keep_special=True) == "ab<x><t>"


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|end|>"])
def test_an_end_marker_that_a_file_calls_ordinary_is_a_control_token_as_in_llama_cpp(tmp_path, marker):
    made = small(tmp_path, tokens=["a", "b", "ab", marker, "</s>"], token_type=[1] * 5)
    assert (made.encode(f"ab{marker}", add_special=False), made.stop_tokens) == ([2, 3], {3})
    assert made.decode([2, 3, 4]) == "ab</s>"


def test_half_a_surrogate_pair_is_a_replacement_character():
    qwen = tokenizer("qwen2")
    assert qwen.decode(qwen.encode(json.loads(r'"a\ud83d"'), add_special=False)) == "a\ufffd"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "martian"}, "pre 'martian' is not supported"),
        ({"pre": None}, "pre is missing"),
        ({"model": "bert"}, "model 'bert' is not supported"),
        ({"tokens": None}, "tokens is missing"),
        ({"token_type": [1]}, "6 tokens but 1 token types"),
        ({"merges": ["b zz"]}, "zz"),
        ({"tokens": [1, 2, 3, 4, 5, 6]}, "cannot be used"),
    ],
)
def test_an_unusable_tokenizer_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=rf"small\.gguf.*{cause}"):
        small(tmp_path, **changes)


_LOST_BOS = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}], "pair": []}


@pytest.mark.parametrize(
    ("model", "others", "cause"),
    [
        ({"unk_token": "<gone>"}, {"pre_tokenizer": None}, "<gone>"),
        ({"vocab": {"a": 0, "b": 4_000_000_000}, "merges": []}, {}, "the id 4,000,000,000"),
        ({}, {"post_processor": _LOST_BOS | {"special_tokens": {}}}, "cannot be used"),  # The package panics.
    ],
)
def test_damage_that_would_show_only_in_use_is_refused_at_once(tmp_path, model, others, cause):
    folder = shutil.copytree(tiny_model("qwen3", 3).hf, tmp_path / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"model": saved["model"] | model} | others))
    with pytest.raises(CheckpointError, match=f"{folder}.*{cause}"):
        load_tokenizer(open_checkpoint(folder))


def test_a_drafter_may_differ_in_added_tokens_and_padding_only(tmp_path):
    target = small(tmp_path)
    check_same_vocabulary(target, small(tmp_path, tokens=["a", "b", "ab", "<y>"], token_type=[1, 1, 1, 3]))
    with pytest.raises(CheckpointError, match="token 0 is 'b' in the draft model and 'a' in the target"):
        check_same_vocabulary(target, small(tmp_path, tokens=["b", "a", "ab"], token_type=[1, 1, 1]))
    with pytest.raises(CheckpointError, match="token 3 is 'ba'"):
        check_same_vocabulary(target, small(tmp_path, tokens=["a", "b", "ab", "ba"], token_type=[1, 1, 1, 1]))


def test_a_folder_has_the_vocabulary_of_its_gguf():
    model = tiny_model("qwen3", 3)
    folder, converted = (load_tokenizer(open_checkpoint(path)) for path in (model.hf, model.gguf))
    assert [folder.token_bytes(token) for token in range(520)] == [converted.token_bytes(token) for token in range(520)]
    assert folder.stop_tokens == converted.stop_tokens == {0, 1}


def test_a_sentencepiece_folder_adds_bos_strips_a_space_and_never_truncates(tmp_path):
    folder = shutil.copytree(tiny_model("llama", 3).hf, tmp_path / "model")
    saved, steps = gguf_vocabulary(checkpoint("llama-spm")).encoder, tokenizers.decoders
    saved.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    saved.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    saved.enable_truncation(4)
    saved.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    loaded = load_tokenizer(open_checkpoint(folder))
    assert loaded.stop_tokens >= {2, 7}
    for text, tokens in llama_cpp.tokenizer_cases("llama-spm"):
        assert loaded.encode(text, add_special=True) == [1, *tokens]
        assert loaded.decode([1, *tokens]) == text
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        load_tokenizer(open_checkpoint(folder))
