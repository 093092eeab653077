"""Requests resume after an engine restart, and a request that crashes the engine fails alone."""

import asyncio
import itertools
import json
import os
import socket
from contextlib import closing

import pytest

from support.engines.engine import start_engine
from support.servers.api import Script, events, eventually, serving
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.http.routes import create_api
from tandem.cluster.client import connection
from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.process import listener
from tandem.workers.protocol.messages import Cancel, Request

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates /v1/completions.


def restart(api, link, max_model_len=32768):
    engine = api.service.engine.client
    engine._loop.call_soon_threadsafe(engine.attach, link, max_model_len)


def test_after_a_restart_a_stream_resumes_and_a_new_request_waits(api, script):
    fields = dict(model="tiny", prompt=[5, 6], stream=True, extra_body={"return_token_ids": True})
    old = api.client.completions.create(max_tokens=500, **fields)
    script.say(script.hear(), [70, 71])
    assert next(old).choices[0].token_ids == [70, 71]
    script.link.close()
    eventually(lambda: api.http.get("/health").status_code == 503)
    assert api.service.engine.client.has_generated
    new, left = (api.client.completions.create(max_tokens=1, **fields) for _ in range(2))
    left.close()
    eventually(lambda: api.http.get("/status").json()["load"]["waiting"] == 2)

    with closing((successor := Script()).link):
        restart(api, successor.front, max_model_len=100)
        requests = [successor.hear(), successor.hear()]
        assert [(each.prompt, each.output_tokens, each.max_tokens) for each in requests] == [
            ([5, 6], [70, 71], 98),
            ([5, 6], [], 1),
        ]
        assert api.http.get("/health").status_code == 200
        assert not api.service.engine.client.has_generated
        for request in requests:
            successor.say(request, [72], finish="length")
        assert [[chunk.choices[0].token_ids for chunk in stream] for stream in (old, new)] == [[[72]], [[72]]]
        assert api.service.engine.client.has_generated


def test_an_engine_that_freezes_in_the_middle_of_a_message_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "READ_TIMEOUT_SECONDS", 0.1)
    with closing((script := Script()).link):
        client = EngineClient(script.front)
        os.write(script.link.fileno(), (20000).to_bytes(4, "big"))
        eventually(lambda: not client.alive)


def survive(kills, requests=3, length=100):
    """Return the outputs, finish reasons and crash count of a toy engine that crashes whenever `kills` is true."""

    async def run():
        script, deaths, batch = Script(), 0, {}
        client, replies, endings = EngineClient(script.front), [[] for _ in range(requests)], {}

        def listen(output, now):
            replies[output.id] += output.tokens
            if output.finish:
                assert output.id not in endings
                endings[output.id] = output.finish

        for index in range(requests):
            client.submit(Request(id=index, prompt=[1], max_tokens=length), listen)
        while len(endings) < requests:
            while script.link.ready():
                request = script.hear()
                batch[request.id] = request, list(request.output_tokens)
            if batch and kills({index: len(reply) for index, (_, reply) in batch.items()}, deaths):
                script.link.close()
                while client.alive:
                    await asyncio.sleep(0)
                script, deaths, batch = Script(), deaths + 1, {}
                client.attach(script.front, 1000)
            for request, reply in list(batch.values()):
                reply.append(len(reply))
                script.say(request, reply[-1:], finish="length" if len(reply) == request.max_tokens else None)
                if len(reply) == request.max_tokens:
                    del batch[request.id]
            await asyncio.sleep(0)
        client.close()
        return replies, [endings[index] for index in range(requests)], deaths

    return asyncio.run(asyncio.wait_for(run(), 60))


def test_only_the_request_that_keeps_killing_the_engine_alone_fails():
    replies, endings, deaths = survive(lambda batch, deaths: batch.get(1) == 10)
    assert (endings, deaths) == (["length", "error", "length"], 5)
    assert replies == [list(range(100)), list(range(10)), list(range(100))]


def test_a_request_that_kills_the_engine_every_fifty_tokens_fails():
    _, endings, deaths = survive(lambda batch, deaths: batch.get(0, 0) >= 50 * (deaths + 1), length=900)
    assert endings == ["error", "length", "length"]
    assert deaths <= 6


def test_requests_that_kill_the_engine_only_together_all_finish():
    replies, endings, deaths = survive(lambda batch, deaths: len(batch) > 1)
    assert (replies, endings) == ([list(range(100))] * 3, ["length"] * 3)
    assert deaths <= 4


def test_a_resumed_reply_keeps_its_seed_penalties_grammar_and_log_probabilities(model, monkeypatch):
    schema = {"type": "array", "items": {"enum": ["cat", "dog", "a b"]}, "minItems": 60, "maxItems": 60}
    body = {
        "messages": [{"role": "user", "content": "ba"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "pets", "schema": schema}},
        **dict(temperature=1.5, seed=3, frequency_penalty=0.5, logprobs=True, max_tokens=150, stream=True),
    }

    def reply():
        text = api.http.post("/v1/chat/completions", json=body).text
        chunks = [choice for event in events(text) for choice in event["choices"]]
        scores = [entry for chunk in chunks for entry in (chunk.get("logprobs") or {}).get("content", [])]
        return [entry["token"] for entry in scores], [entry["logprob"] for entry in scores]

    def hear_then_change_engines(*arguments):
        hear(*arguments)
        if next(heard) == 40:
            first.close()
            api.service.engine.client.attach(second.channel, second.plan.max_model_len)

    hear, heard = Generation._on_output, itertools.count()
    with (
        start_engine(model.gguf) as first,
        start_engine(model.gguf) as second,
        serving(first.plan, first.channel) as api,
    ):
        tokens, scores = reply()
        monkeypatch.setattr(Generation, "_on_output", hear_then_change_engines)
        resumed_tokens, resumed_scores = reply()
    assert len(tokens) == 150
    assert resumed_tokens == tokens
    assert resumed_scores == pytest.approx(scores, abs=1e-3)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_client_that_stops_reading_is_dropped_and_its_request_cancelled(api, script, monkeypatch):
    monkeypatch.setattr(listener, "UNREAD_SECONDS", 0.5)
    with closing(listener.bind("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def stall():
        body = json.dumps({"prompt": "ba", "stream": True, "max_tokens": 30000})
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", port))
            client.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            request = script.hear()
            script.say(request, [70] * 20000)
            assert script.hear() == Cancel(request.id)

    async def serve():
        serving = listener.Listener(create_api(api.service), "127.0.0.1", port)
        try:
            await asyncio.to_thread(stall)
        finally:
            await serving.close()

    asyncio.run(serve())
