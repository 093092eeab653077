"""`echo` with `logprobs`, and `prompt_logprobs`. The expected values are transformers' for its own greedy tokens."""

import pytest

from support.servers.api import events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "ba"}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates /v1/completions.


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_with_null_first(live, model, max_tokens):
    cases = model.cases[1:3]
    prompts = [case.prompt + case.tokens for case in cases]
    answer = live.client.completions.create(model="m", prompt=prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    for case, prompt, choice in zip(cases, prompts, answer.choices, strict=True):
        scores, own = choice.logprobs, slice(len(case.prompt), len(prompt))
        assert [len(each) for each in scores.model_dump().values()] == [len(prompt) + max_tokens] * 4
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[own] == pytest.approx(case.logprobs, abs=2e-3)
        assert [max(each.values()) for each in scores.top_logprobs[own]] == scores.token_logprobs[own]
    assert answer.usage.completion_tokens == 2 * max_tokens


def test_offsets_point_into_the_echoed_text_and_a_stream_agrees(live):
    body = dict(prompt="ba <|im_start|>c d", echo=True, logprobs=0, max_tokens=6, temperature=0)
    (choice,) = live.http.post(COMPLETIONS, json=body).json()["choices"]
    scores = choice["logprobs"]
    assert "".join(scores["tokens"]) == choice["text"]
    assert scores["text_offset"] == [len("".join(scores["tokens"][:at])) for at in range(len(scores["tokens"]))]
    chunks = [each["choices"][0] for each in events(live.http.post(COMPLETIONS, json=body | {"stream": True}).text)]
    assert {key: [each for chunk in chunks for each in chunk["logprobs"][key]] for key in scores} == scores


def test_prompt_logprobs_have_vllms_form(live, model):
    case = model.cases[0]
    body = dict(prompt=case.prompt + case.tokens[:1] + [0], prompt_logprobs=2, max_tokens=1)
    (choice,) = live.http.post(COMPLETIONS, json=body).json()["choices"]
    first, *_, likely, unlikely = choice["prompt_logprobs"]
    assert (first, choice["logprobs"], len(choice["prompt_logprobs"])) == (None, None, len(body["prompt"]))
    assert {int(token): entry["rank"] for token, entry in likely.items()} == dict(
        zip(case.top_tokens[0][:2], (1, 2), strict=True)
    )
    assert list(map(int, unlikely)) == [0, *case.top_tokens[1][:2]]
    assert unlikely["0"]["rank"] > 2 and unlikely["0"]["decoded_token"] == "<|endoftext|>"

    chat = live.http.post(CHAT, json=dict(messages=HELLO, prompt_logprobs=0, max_tokens=1)).json()
    rendered = live.http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    plain = live.http.post(COMPLETIONS, json=dict(prompt=rendered, prompt_logprobs=0, max_tokens=1)).json()
    assert chat["prompt_logprobs"] == plain["choices"][0]["prompt_logprobs"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, dict(prompt=[[5] * 30000] * 2, echo=True, logprobs=20), "prompt"),
        (COMPLETIONS, dict(prompt="ba", prompt_logprobs=1, stream=True), "prompt_logprobs"),
        (CHAT, dict(messages=HELLO, prompt_logprobs=21), "prompt_logprobs"),
        ("/v1/messages", dict(messages=HELLO, prompt_logprobs=1), "prompt_logprobs"),
    ],
)
def test_what_cannot_be_scored_is_refused(api, path, body, param):
    answer = api.http.post(path, json=body)
    assert answer.status_code == 400
    assert answer.json()["error"].get("param", param) == param
