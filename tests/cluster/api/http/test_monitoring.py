"""Tests /status and /metrics after scripted steps, and the server's defaults for requests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engines.engine import plan_for
from support.oracles.monitoring import samples
from support.servers.api import Script, serving
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.config.request_defaults import RequestDefaults


@pytest.fixture
def scripted(model):
    script = Script()
    plan = plan_for(model.gguf, model.gguf, devices=2, ctx_size=8192)
    with serving(plan, script.front, defaults={"temperature": 0.25, "top_k": 7, "max_tokens": 40}) as api:

        def exchange(path, body, steps):
            """Play steps of (drafted, accepted) tokens. Return the engine's request and the response."""
            with ThreadPoolExecutor(1) as pool:
                answer = pool.submit(api.http.post, path, json=body)
                request = script.hear()
                script.say(request, [5], cached=len(request.prompt) // 64 * 64)
                for drafted, accepted in steps:
                    script.say(request, [5] * (accepted + 1), draft=[5] * drafted, accepted=accepted)
                script.say(request, [5], finish="length")
                return request, answer.result().json()

        yield api, exchange
    script.link.close()


def test_acceptance_by_position_and_by_context(scripted):
    api, exchange = scripted
    exchange("/v1/completions", {"prompt": [5] * 100}, [(4, 4), (4, 1), (2, 2), (3, 0)])
    exchange("/v1/completions", {"prompt": [5] * 5000}, [(4, 0), (4, 1)])
    status = api.http.get("/status").json()
    acceptance = status["acceptance"]
    assert [(row["draft_n"], row["draft_n_accepted"]) for row in acceptance["by_position"]] == [
        (6, 4),
        (6, 2),
        (5, 1),
        (4, 1),
    ]
    by_context = [(row["up_to"], row["draft_n"], row["mean_length"]) for row in acceptance["by_context"]]
    assert by_context == [(1024, 13, 2.75), (4096, 0, None), (16384, 8, 1.5)]
    assert (acceptance["drafts"], acceptance["rate"]) == (6, 8 / 21)
    assert status["tokens"] == {
        "prompt": 5100,
        "cached": 64 + 4992,
        "generated": 18,
        "restored": 0,
        "read_from_disk": 0,
    }
    assert status["latency"]["first_token"]["count"] == 2

    served = samples(api.http.get("/metrics").text)
    assert served["tandem_draft_tokens_by_position_total", (("position", "3"),)] == 5
    assert served["tandem_draft_accepted_tokens_by_position_total", (("position", "2"),)] == 2
    assert served["tandem_draft_accepted_tokens_by_context_total", (("up_to", "16384"),)] == 1
    assert served["tandem_prompt_cached_tokens_total", ()] == 5056


def test_a_devices_parts_add_up_to_what_it_may_use(scripted):
    api, _ = scripted
    plan = api.service.engine.plan
    for shown, device in zip(api.http.get("/status").json()["devices"], plan.devices, strict=True):
        assert sum(shown["planned_bytes"].values()) == device.usable_bytes
        assert (shown["planned_bytes"]["drafter"] > 0) == (device.name in plan.draft.devices)


def test_a_chat_says_which_tokens_were_drafted(scripted):
    body = {"messages": [{"role": "user", "content": "hi"}], "return_token_ids": True}
    _, answer = scripted[1]("/v1/chat/completions", body, [(4, 2), (1, 0)])
    assert answer["choices"][0]["drafted"] == [False, True, True, False, False, False]


def test_the_servers_defaults_fill_only_what_a_request_leaves_out(scripted):
    _, exchange = scripted
    request, _ = exchange("/v1/completions", {"prompt": [5], "temperature": None}, [])
    assert (request.sampling.temperature, request.sampling.top_k, request.max_tokens) == (0.25, 7, 40)
    request, _ = exchange("/v1/completions", {"prompt": [5], "temperature": 1, "n_predict": 50}, [])
    assert (request.sampling.temperature, request.sampling.top_k, request.max_tokens) == (1, 7, 50)


def test_a_response_reports_the_settings_that_were_in_force(scripted):
    _, exchange = scripted
    _, answer = exchange("/v1/responses", {"input": "?", "tools": [{"type": "web_search"}]}, [])
    assert (answer["temperature"], answer["max_output_tokens"], answer["tools"]) == (0.25, 40, [])


def test_a_default_has_the_bounds_of_the_field_that_it_fills():
    """Defaults skip the request's validation."""
    for name, field in RequestDefaults.model_fields.items():
        if field.metadata and name not in ("n_predict", "reasoning_budget"):
            filled = GenerationFields.model_fields[field.serialization_alias or name]
            assert field.metadata == filled.metadata, name
