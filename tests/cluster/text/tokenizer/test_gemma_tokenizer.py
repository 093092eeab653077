"""Checks Gemma 4's tokenizer against llama.cpp's own cases."""

import pytest

from support.models.gguf_files import write_gguf
from support.oracles import llama_cpp
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.sources.opening import open_checkpoint


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(open_checkpoint(llama_cpp.vocabulary("gemma-4")))


def test_ids_are_llama_cpps(tokenizer):
    cases = llama_cpp.tokenizer_cases("gemma-4")
    assert len(cases) > 40
    for text, tokens in cases:
        assert tokenizer.encode(text, add_special=False, parse_special=False) == tokens
        assert tokenizer.decode(tokens) == text


def test_a_run_of_newlines_is_one_token_where_the_vocabulary_has_it(tokenizer):
    """llama.cpp looks such a run up whole. The merges must come to the same."""
    assert {len(tokenizer.encode("a" + "\n" * count + "b", add_special=False)) for count in range(1, 32)} == {3}


def test_bos_stop_tokens_and_markers(tokenizer):
    assert tokenizer.encode("", add_special=True) == [2]
    assert tokenizer.stop_tokens == {1, 50, 106}  # </s> is text here.
    assert tokenizer.decode([105, 48, 49, 106]) == "<|tool_call><tool_call|>"
    assert 106 not in tokenizer.encode("a<turn|>", add_special=False, parse_special=False)


def test_an_early_file_still_gets_its_bos_and_its_end(tmp_path):
    keys = dict(model="gemma4", tokens=["a", "<eos>", "<bos>", "aa"], merges=["a a"], token_type=[1, 1, 3, 1])
    keys |= dict(bos_token_id=2, add_bos_token=False)
    path = write_gguf(tmp_path / "early.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    early = load_tokenizer(open_checkpoint(path))
    assert (early.encode("aa", add_special=True), early.stop_tokens) == ([2, 3], {1})
