"""Checks the OpenAPI document against the routes' real requests and responses."""

import json

import jsonschema
import pytest

from fuzz import requests
from fuzz.conversations import reply_of
from support.models import chat_templates

HELLO = [{"role": "user", "content": "ba"}]


@pytest.fixture(scope="module")
def description(api):
    return api.http.get("/openapi.json").json()


def check(value, content, components):
    jsonschema.validate(value, content["application/json"]["schema"] | {"components": components})


def check_answer(description, method, path, status, answer):
    """Every object is closed here, so that a field which the schema lacks also fails."""
    schemas = description["components"]["schemas"]
    closed = {name: {"additionalProperties": False} | schema for name, schema in schemas.items()}
    check(answer, description["paths"][path][method]["responses"][str(status)]["content"], {"schemas": closed})


def is_described(description, path, body):
    try:
        check(body, description["paths"][path]["post"]["requestBody"]["content"], description["components"])
    except jsonschema.ValidationError:
        return False
    return True


def test_requests_with_tools_and_their_responses_match_the_schema(description):
    reply = "<think>\nHm.\n</think>\n\nSo.\n" + reply_of("qwen3").partition("</think>")[2]
    server = requests.Server(chat_templates.template("qwen3"))
    for path, body in requests.BODIES:
        body = body | {"stream": False, "return_token_ids": True}
        status, answer = server.post(path, json.dumps(body).encode(), reply)
        assert status == 200
        assert is_described(description, path, body)
        check_answer(description, "post", path, 200, json.loads(answer))


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/responses", {"input": "ba", "max_output_tokens": -1, "temperature": None}, 503),
        ("/v1/responses", {"input": []}, 400),
        ("/v1/completions", {"prompt": "ba", "logit_bias": [[5, False]], "stop": None, "repeat_penalty": 2}, 503),
        ("/v1/completions", {"prompt": "ba", "logit_bias": {"a": 1}}, 400),
        ("/v1/completions", {"prompt": "ba", "repeat_penalty": 0}, 400),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 0}, 400),
        ("/completion", {"prompt": [5, "ba"], "n_predict": 0}, 503),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "content": None}, *HELLO]}, 503),
        ("/v1/messages", {"messages": HELLO, "stop_sequences": ["x"] * 65}, 400),
    ],
)
def test_field_aliases_and_errors_match_the_schema(api, description, path, body, status):
    """There is no engine, so a request that is accepted gets 503."""
    response = api.http.post(path, json=body)
    assert (response.status_code, is_described(description, path, body)) == (status, status == 503)
    check_answer(description, "post", path, status, response.json())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "ba c", "echo": True, "logprobs": 1, "prompt_logprobs": 1}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1}),
        ("/completion", {"prompt": ["ba", "c"], "n_predict": 2, "n_probs": 1}),
        ("/v1/embeddings", {"input": ["ba", "c"]}),
        ("/embedding", {"content": "ba"}),
        ("/apply-template", {"messages": HELLO}),
    ],
)
def test_scores_embeddings_and_llama_cpps_routes_match_the_schema(live, description, monkeypatch, path, body):
    live.change_model(monkeypatch, defaults={"pooling": "last"})
    check_answer(description, "post", path, 200, live.http.post(path, json=body).json())


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/{name}", "/health", "/plan", "/props", "/status"])
def test_get_routes_match_the_schema(api, description, path):
    response = api.http.get(path.format(name="tiny"))
    check_answer(description, "get", path, response.status_code, response.json())
