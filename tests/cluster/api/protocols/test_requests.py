"""Tests which requests reach the engine, and which are refused."""

import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tandem.cluster.api.http.body import MAX_BODY_BYTES
from tandem.workers.protocol.messages import SamplingParams

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "ba"}]}, COMPLETIONS: {"prompt": "ba"}}
BODIES = VALID | {"/v1/responses": {"input": "ba"}, "/v1/messages": VALID[CHAT]}


def asked(api, script, path, **fields):
    with api.http.stream("POST", path, json=BODIES[path] | fields | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        request = script.hear()
    script.hear()  # This is its cancellation.
    return request


def user_says(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize("path", VALID)
def test_sampling_fields_reach_the_engine(api, script, path):
    fields = dict(temperature=0.5, top_k=7, top_p=0.9, min_p=0.1, presence_penalty=-1, frequency_penalty=2, seed=3)
    request = asked(api, script, path, repetition_penalty=1.25, max_tokens=5, **fields)
    assert (request.sampling, request.max_tokens) == (SamplingParams(repetition_penalty=1.25, **fields), 5)
    assert 1 in request.stop_tokens
    assert not asked(api, script, path, ignore_eos=True).stop_tokens


@pytest.mark.parametrize(
    ("defaults", "fields", "meant"),
    [
        ({}, {"repeat_penalty": 1.5}, {"repetition_penalty": 1.5, "repeat_window": 64}),
        ({}, {"repeat_penalty": 1.5, "repeat_last_n": 7}, {"repetition_penalty": 1.5, "repeat_window": 7}),
        ({}, {"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}),
        ({}, {"repeat_penalty": 1.5, "repeat_last_n": 0, "presence_penalty": 1}, {"presence_penalty": 1}),
        ({"repeat_last_n": 9}, {"repeat_penalty": 1.5}, {"repetition_penalty": 1.5, "repeat_window": 9}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1}, {}),
        ({"sampling_style": "llama.cpp"}, {"presence_penalty": 1}, {"presence_penalty": 1, "count_window": 64}),
        ({"sampling_style": "llama.cpp"}, {"presence_penalty": 1, "repeat_last_n": 0}, {}),
        ({"top_k": 5, "top_p": 0.5}, {"samplers": ["top-p", "dry", "temp"]}, {"top_p": 0.5, "temperature_last": True}),
        ({"top_k": 5, "min_p": 0.5}, {"samplers": "ktm"}, {"top_k": 5, "min_p": 0.5}),
        (
            {"top_k": 5, "top_p": 0.5},
            {"samplers": ["top_k", "typical_p", "top_p", "min_p", "temperature"]},
            {"top_k": 5, "top_p": 0.5, "temperature_last": True},
        ),
        ({"top_k": 5}, {"samplers": []}, {"top_k": 5}),
    ],
)
def test_llama_cpps_sampling_fields_reach_the_engine(api, script, monkeypatch, defaults, fields, meant):
    api.change_model(monkeypatch, defaults=defaults)
    assert asked(api, script, CHAT, seed=1, **fields).sampling == SamplingParams(temperature=1, seed=1, **meant)


@pytest.mark.parametrize("path", BODIES)
def test_the_cache_fields_reach_the_engine(api, script, path):
    plain, own = asked(api, script, path), asked(api, script, path, cache_salt="tenant", cache_prompt=False)
    assert (plain.cache_salt, plain.cache_prompt, own.cache_salt, own.cache_prompt) == ("", True, "tenant", False)
    assert None is not plain.group != own.group


def test_the_choices_of_a_request_share_a_group(api, script):
    with api.http.stream("POST", COMPLETIONS, json={"prompt": ["a", "b"], "n_cmpl": 2, "stream": True}):
        requests = [script.hear() for _ in range(4)]
    assert len({each.id for each in requests}) == 4
    assert {each.group for each in requests} == {requests[0].id}


def test_special_tokens_are_added_and_shown_on_request(api, script, oracle, monkeypatch):
    token = oracle.token_to_id("<|im_start|>")
    encode = api.service.model.tokenizer.encode
    monkeypatch.setattr(
        api.service.model.tokenizer,
        "encode",
        lambda text, add_special: [token] * add_special + encode(text, add_special=False),
    )
    for on in (True, False):
        body = {"prompt": "ba", "add_special_tokens": on, "skip_special_tokens": not on}
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(api.http.post, COMPLETIONS, json=body)
            request = script.hear()
            script.say(request, [token], finish="length")
        assert (request.prompt[0] == token) == on
        assert answer.result().json()["choices"][0]["text"] == "<|im_start|>" * on


def test_extreme_values_are_brought_into_the_engines_range(api, script):
    request = asked(api, script, COMPLETIONS, temperature=1e-40, top_k=10**15, seed=-2, max_tokens=-1)
    assert request.sampling == SamplingParams(temperature=0, top_k=2**31 - 1, seed=2**64 - 2)
    assert len(request.prompt) + request.max_tokens == api.service.engine.plan.max_model_len


def test_null_neutral_and_unknown_fields_change_nothing(api, script):
    harmless = dict(tools=[], tool_choice="auto", response_format={"type": "text"}, logit_bias={}, user="me", stop=[""])
    nulls = dict.fromkeys(["temperature", "max_completion_tokens", "stream_options", "n", "top_logprobs", "audio"])
    harmless |= dict(
        top_n_sigma=-1, adaptive_target=-1.0, bad_words=[], thinking_budget_tokens=-1, n_probs=0, echo=False
    )
    request = asked(api, script, CHAT, seed=1, max_tokens=9, mirostat=0, **harmless, **nulls)
    assert (request.sampling, request.max_tokens) == (SamplingParams(temperature=1, seed=1), 9)


def test_messages_are_rendered_through_the_template(api, script, oracle):
    long = "ba " * 2000
    messages = [
        {"role": "developer", "content": long},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "user", "content": [{"type": "text", "text": "{{ 1 }}"}, {"type": "text", "text": "😀"}]},
    ]
    assert oracle.decode(asked(api, script, CHAT, messages=messages).prompt, skip_special_tokens=False) == (
        f"<|im_start|>system\n{long}<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>user\n{{ 1 }}\n😀<|im_end|>\n<|im_start|>assistant\n"
    )


F = {"type": "function", "function": {"name": "f"}}
INVALID = [
    *(
        (path, {name: value}, name)
        for path, name, values in [
            (CHAT, "temperature", [-1, "nan", "hot", 1e30]),
            (CHAT, "top_p", [1.5]),
            (CHAT, "top_k", [-2, 1.5]),
            (CHAT, "min_p", [-0.1]),
            (CHAT, "presence_penalty", [3]),
            (CHAT, "repeat_penalty", [0]),
            (CHAT, "repeat_last_n", [-2]),
            (CHAT, "samplers", [5, ["infill"], "top_k;min_p;top_k"]),
            (CHAT, "cache_salt", ["", 5, "x" * 1025]),
            (CHAT, "max_tokens", [0, -2]),
            (CHAT, "n", [0, 257]),
            (CHAT, "stop", [5, [None], ["x"] * 65, "x" * 1025]),
            (CHAT, "top_logprobs", [21, 2]),
            (CHAT, "messages", [None, [], "hi"]),
            (CHAT, "logit_bias", [{"512": 1}, {"-1": 1}, [[512, False]], dict.fromkeys(map(str, range(1025)), 1)]),
            (CHAT, "tools", [[F, F], [F] * 513]),
            (CHAT, "tool_choice", ["required", "always", F]),
            (CHAT, "response_format", [{"type": "json_schema"}]),
            (CHAT, "reasoning_effort", ["some"]),
            (CHAT, "continue_final_message", [True]),
            (COMPLETIONS, "logprobs", [-1, 21]),
            (COMPLETIONS, "prompt", [None, "", [], [[]], [512], [-1], [2**70], [1.5], [True], [1, "a"], ["a"] * 257]),
        ]
        for value in values
    ),
    (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (CHAT, {"tools": [{"function": {"name": 'f">'}}]}, "tools[0].function.name"),
    (CHAT, user_says(5), "messages[0].content"),
    (CHAT, user_says([{"type": "text"}]), "messages[0].content[0]"),
]

LACKING = dict(top_n_sigma=1, adaptive_target=0, allowed_token_ids=[5], bad_words=["a"], truncate_prompt_tokens=9)
UNSUPPORTED = [
    *((path, {name: value}, name) for path in VALID for name, value in LACKING.items()),
    ("/v1/responses", {"n_cmpl": 2}, "n_cmpl"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"messages": [{"role": "function", "content": "4"}]}, "messages[0]"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
    (CHAT, user_says([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0]"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    (COMPLETIONS, {"tools": [F]}, "tools"),
]


@pytest.mark.parametrize(
    ("path", "fields", "param", "code"),
    [(*case, "invalid_value") for case in INVALID] + [(*case, "unsupported_parameter") for case in UNSUPPORTED],
)
def test_a_refusal_names_the_field(api, path, fields, param, code):
    response = api.http.post(path, json=BODIES[path] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\\ud83d"}', b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 10**5],
    ids=lambda body: repr(body[:30]),
)
def test_a_body_that_is_not_a_json_object_is_refused(api, body):
    response = api.http.post(COMPLETIONS, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_a_huge_body_is_refused(api):
    assert api.http.post(COMPLETIONS, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


def test_curls_content_type_and_a_byte_order_mark_are_fine(api, oracle):
    body = codecs.BOM_UTF8 + json.dumps({"content": "ba😀"}).encode()
    response = api.http.post("/tokenize", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.json() == {"tokens": oracle.encode("ba😀").ids}


def test_chat_needs_a_template(api, monkeypatch):
    api.change_model(monkeypatch, template=None)
    assert api.http.post(CHAT, json=VALID[CHAT]).json()["error"]["code"] == "no_chat_template"
