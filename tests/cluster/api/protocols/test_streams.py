"""Tests what passes between the HTTP client and the engine, and when."""

import http.client
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from support.servers.api import events, eventually
from tandem.cluster.api.protocols import streaming
from tandem.workers.protocol.messages import Cancel, Logprobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates /v1/completions.


def stream(api, prompt="ba", **fields):
    return api.client.completions.create(model="tiny", prompt=prompt, stream=True, **fields)


def test_each_step_is_sent_at_once_and_a_stop_string_is_held_then_cancels(api, script, oracle):
    chunks = stream(api, stop="123", stream_options={"include_usage": True})
    request = script.hear()
    for said, sent in [("0", "0"), ("912", "9"), ("41", "124"), ("2345", "")]:
        script.say(request, oracle.encode(said).ids)
        assert next(chunks).choices[0].text == sent
    assert script.hear() == Cancel(request.id)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [len("0912" + "41" + "23")]


def test_a_backlog_is_merged_into_one_chunk(api, script, oracle, monkeypatch):
    busy, release = threading.Event(), threading.Event()

    async def stall_the_loop():
        busy.set()
        release.wait(30)
        return {}

    monkeypatch.setattr(api.service.engine, "status", stall_the_loop)
    chunks = stream(api)
    request = script.hear()
    with ThreadPoolExecutor() as pool:
        pool.submit(api.http.get, "/status")
        assert busy.wait(30)
        for digit in "12345":
            script.say(request, oracle.encode(digit).ids, finish="length" if digit == "5" else None)
        release.set()
    assert [chunk.choices[0].text for chunk in chunks] == ["12345"]


def test_a_stop_token_counts_but_has_no_text(api, script, oracle):
    chunks = stream(api)
    script.say(script.hear(), oracle.encode("12").ids, finish="stop")
    (chunk,) = chunks
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason, chunk.timings["predicted_n"]) == ("1", "stop", 2)


def test_half_characters_and_impossible_tokens_can_be_encoded_in_json(api, script, oracle):
    chunks = stream(api, logprobs=1)
    first, second = oracle.encode("é").ids
    scores = [Logprobs(-1.0, [second], [-math.inf]), Logprobs(math.nan, [], [])]
    script.say(script.hear(), [first, second], logprobs=scores, finish="length")
    ((choice,),) = (chunk.choices for chunk in chunks)
    assert choice.text == "é"
    assert choice.logprobs.top_logprobs == [{r"bytes:\xc3": -1, r"bytes:\xa9": -9999}, {r"bytes:\xa9": -9999}]


def test_messages_larger_than_the_sockets_buffers_pass_both_ways(api, script, oracle):
    prompt = [400] * 30_000
    chunks = stream(api, prompt, n=128)
    requests = [script.hear() for _ in range(128)]
    assert all(request.prompt == prompt for request in requests)
    script.say(requests[0], [], finish="error", error="x" * 8_000_000)
    with pytest.raises(openai.APIError) as failure:
        next(chunks)
    assert len(failure.value.message) == 8_000_000
    assert {script.hear() for _ in requests[1:]} == {Cancel(request.id) for request in requests[1:]}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_a_client_that_disconnects_cancels_its_request(api, script, streamed, started):
    with closing(http.client.HTTPConnection(api.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "ba", "stream": streamed}))
        request = script.hear()
        if started:
            script.say(request, [70])
    assert script.hear() == Cancel(request.id)


def test_a_waiting_stream_is_kept_alive(api, script, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    with api.http.stream("POST", "/v1/completions", json={"prompt": "ba", "stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        texts = response.iter_text()
        assert next(texts).startswith(":\n\n")
        script.say(script.hear(), [70], finish="length")
        rest = "".join(texts)
    assert len(events(rest)) == 1
    assert rest.endswith("\n\ndata: [DONE]\n\n")


def test_closing_the_engine_client_ends_its_requests(api, script):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(api.http.post, "/v1/completions", json={"prompt": "ba"})
        script.hear()
        chunks = stream(api)
        script.say(script.hear(), [70])
        next(chunks)
        api.service.engine.client.close()
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "engine_error")
    with pytest.raises(openai.APIError, match="engine stopped"):
        next(chunks)
    assert api.http.get("/health").status_code == 503
    assert api.http.post("/v1/completions", json={"prompt": "ba", "stream": True}).status_code == 503


def test_the_client_does_not_repeat_a_request_that_the_engine_failed_on(api, script):
    with ThreadPoolExecutor() as pool:
        ask = api.client.with_options(max_retries=1, timeout=5).completions.create
        answer = pool.submit(ask, model="any", prompt="ba")
        script.say(script.hear(), [], finish="error", error="It kept stopping the actors.")
        with pytest.raises(openai.InternalServerError, match="kept stopping"):
            answer.result()


def test_a_full_queue_gets_429_until_there_is_room(api, script, monkeypatch):
    monkeypatch.setattr(api.service, "max_queue", 2)
    streams = [stream(api) for _ in range(api.service.engine.plan.engine_config.parallel + 2)]
    with pytest.raises(openai.RateLimitError, match="--max-queue") as refusal:
        stream(api)
    assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "2")
    assert api.http.get("/health").status_code == 200
    script.say(script.hear(), [70], finish="length")
    list(streams[0])
    stream(api).close()


def test_long_texts_that_wait_to_be_tokenised_are_bounded_too(api, monkeypatch):
    release, count = threading.Event(), api.service.engine.plan.engine_config.parallel + 1
    monkeypatch.setattr(api.service, "max_queue", 1)
    monkeypatch.setattr(api.service.model.tokenizer, "encode", lambda *_, **__: [5] * release.wait(60))

    def post():
        return api.http.post("/tokenize", json={"content": "ba" * 2000}).status_code

    with ThreadPoolExecutor(count) as pool:
        waiting = [pool.submit(post) for _ in range(count)]
        eventually(lambda: api.service.preprocessing.total() == count)
        assert post() == 429
        release.set()
        assert [each.result() for each in waiting] == [200] * count
    assert post() == 200


def test_texts_that_are_only_counted_hold_up_no_prompt(api, script, monkeypatch):
    release, count = threading.Event(), 9
    api.service.max_queue = count - api.service.engine.plan.engine_config.parallel  # They fill their queue.
    monkeypatch.setattr(
        api.service.model.tokenizer, "encode", lambda text, **_: [5] * (text[0] == "a" or release.wait(60))
    )
    with ThreadPoolExecutor(count) as pool:
        waiting = [pool.submit(api.http.post, "/tokenize", json={"content": "b" * 4000}) for _ in range(count)]
        eventually(lambda: api.service.preprocessing.total() == count)
        with stream(api, "a" * 4000):
            assert script.hear().prompt == [5]
        assert not any(each.done() for each in waiting)
        release.set()


def test_health_notices_a_death_before_the_first_request(api, script):
    assert api.http.get("/health").status_code == 200
    script.link.close()
    eventually(lambda: api.http.get("/health").status_code == 503)
