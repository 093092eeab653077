"""A pasted llama-server line samples as the real llama-server does."""

import pytest

from support.models.tiny import tiny_model
from support.oracles import llama_cpp
from support.servers.server import Server

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def generate():
    """Return the tokens that Tandem and llama-server give for one request."""
    model = tiny_model("qwen3")
    variables = {"LLAMA_ARG_MODEL": str(model.gguf), "LLAMA_ARG_DEVICE": "none", "LLAMA_ARG_CTX_SIZE": "1024"}
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"  # Rounding to f16 would decide near ties.
    with Server("llama-server", *exact, env=variables) as ours, llama_cpp.server(model.gguf, *exact) as theirs:

        def both(**fields):
            body = {"prompt": model.cases[1].prompt, "return_token_ids": True, "return_tokens": True} | fields
            answers = ours.post("/v1/completions", body), theirs.post("/completion", json=body, timeout=60).json()
            return answers[0]["choices"][0]["token_ids"], answers[1]["tokens"]

        yield both


def test_penalties_give_the_same_greedy_tokens(generate):
    replies = set()
    for fields in (
        {},
        {"repeat_penalty": 2},
        {"repeat_penalty": 2, "repeat_last_n": 4},
        {"presence_penalty": 2, "frequency_penalty": 1, "repeat_last_n": 16},
    ):
        ours, theirs = generate(temperature=0, n_predict=100, **fields)
        assert ours == theirs, fields
        replies.add(tuple(ours))
    assert len(replies) == 4


def test_top_p_and_min_p_apply_before_the_temperature(generate):
    ours, theirs = zip(
        *(generate(temperature=100, min_p=0.022, n_predict=1, seed=seed) for seed in range(60)), strict=True
    )
    assert {tokens[0] for tokens in ours} == {tokens[0] for tokens in theirs}
    assert len({tokens[0] for tokens in ours}) == 3  # transformers puts three tokens above that min-p.
