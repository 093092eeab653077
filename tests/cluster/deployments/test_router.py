"""The router in front of two real APIs on loopback, without Ray.

`tests/e2e/deployment/test_machines.py` runs it under Serve.
"""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest

from support.engines.engine import plan_for
from support.models.tiny import tiny_model
from support.servers.api import Script, serving
from tandem.cluster.api.http.body import MAX_BODY_BYTES
from tandem.cluster.config import AppConfig
from tandem.cluster.deployments.router.deployment import Router
from tandem.cluster.deployments.router.prefix_hashes import prefix_hashes
from tandem.cluster.deployments.router.proxy import RequireRouterToken
from tandem.cluster.deployments.router.replica_set import ReplicaReport, ReplicaSet
from tandem.cluster.process.listener import Listener
from tandem.workers.protocol.messages import Cancel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client warns about /v1/completions.

KEY = "clé"
HELLO = {"prompt": [5, 6], "max_tokens": 1}


def report(index, url="", token="first", ready=True, parallel=2):
    return ReplicaReport(index, url, token, ready, parallel)


@pytest.fixture(scope="module")
def plan():
    return plan_for(tiny_model("qwen3", 2).gguf)


@pytest.fixture(scope="module")
def on_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture
def site(plan, on_loop, tmp_path):
    (tmp_path / "key").write_text(KEY)
    router, scripts = object.__new__(Router), [Script(), Script()]

    async def start():
        await router.__init__(AppConfig.parse({"model": "m", "api_key_file": tmp_path / "key"}), None, None)
        return Listener(router.__serve_build_asgi_app__(), "127.0.0.1", 0)

    listener, headers = on_loop(start()), {"Authorization": f"Bearer {KEY}".encode()}
    with (
        serving(plan, scripts[0].front, api_key=KEY) as first,
        serving(plan, scripts[1].front, api_key=KEY) as second,
        httpx.Client(
            base_url=f"http://127.0.0.1:{listener.port}", headers=headers, timeout=60, trust_env=False
        ) as http,
    ):
        for index, api in enumerate([first, second]):
            on_loop(router.update(report(index, api.url)))
        yield SimpleNamespace(
            http=http, scripts=scripts, apis=[first, second], update=lambda each: on_loop(router.update(each))
        )
    on_loop(listener.close())
    on_loop(router.__del__())


@contextmanager
def dying_replica(partial_response):
    """Yield the URL of a replica that reads one request, sends these bytes and closes the connection."""

    def answer():
        with listener.accept()[0] as connection:
            heard = b""
            while not heard.endswith(b"}"):
                heard += connection.recv(1 << 16)
            connection.sendall(partial_response)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        answered = pool.submit(answer)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        answered.result()


def answered_by(site, index):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.http.post, "/v1/completions", json=HELLO)
        site.scripts[index].say(site.scripts[index].hear(), [7], finish="length")
    return reply.result().raise_for_status().headers["x-tandem-replica"] == str(index)


def test_each_step_of_a_stream_is_forwarded_at_once_and_a_client_that_leaves_cancels(site):
    script = site.scripts[0]
    with site.http.stream(
        "POST", "/v1/completions", json={"prompt": [5], "stream": True, "return_token_ids": True}
    ) as r:
        request, lines = script.hear(), filter(None, r.iter_lines())
        for token in (70, 71):
            script.say(request, [token])
            assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["token_ids"] == [token]
    assert script.hear() == Cancel(request.id)


def test_a_client_that_leaves_before_a_whole_reply_cancels_it(site):
    body = json.dumps(HELLO)
    with socket.create_connection(("127.0.0.1", site.http.base_url.port)) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        request = site.scripts[0].hear()
    assert site.scripts[0].hear() == Cancel(request.id)


@pytest.mark.parametrize("partial_response", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"])
def test_a_request_whose_replica_dies_before_responding_goes_to_another(site, partial_response):
    with dying_replica(partial_response) as url:
        site.update(report(0, url))
        assert answered_by(site, 1)


def test_a_replica_that_is_draining_is_skipped(site):
    site.apis[0].service.draining = True
    assert answered_by(site, 1)
    assert site.http.get("/health").status_code == 200
    site.apis[1].service.draining = True
    refusal = site.http.get("/health")
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "2")


def test_a_stream_that_breaks_off_ends_with_an_error_that_the_client_raises(site):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 999\r\n\r\n"
    with dying_replica(head + b'data: {"choices": [{"text": "one"}]}\n\ndata: {"choi') as url:
        site.update(report(0, url))
        reply = site.http.post("/v1/completions", json={"prompt": [5], "stream": True})
    client = openai.OpenAI(api_key="unused", base_url=str(site.http.base_url))
    chunks = openai.Stream(cast_to=object, response=reply, client=client)
    assert next(chunks) == {"choices": [{"text": "one"}]}
    with pytest.raises(openai.APIError, match="stopped in the middle"):
        next(chunks)


def test_one_replica_can_be_asked_by_its_number(site):
    assert site.http.get("/status").headers["x-tandem-replica"] == "0"
    assert site.http.get("/replicas/1/status").raise_for_status().headers["x-tandem-replica"] == "1"
    assert site.http.get("/replicas/1/").headers["location"] == "/replicas/1/dashboard"
    keyless = site.http.get("/replicas/1/dashboard", headers={"Authorization": "none"})
    # Otherwise a browser would not ask for the key.
    assert keyless.headers["www-authenticate"].startswith("Basic")
    assert site.http.get("/replicas/2/status").json()["error"]["message"].startswith("Replica 2 is not answering")


def test_refusals_are_those_of_a_single_server(site):
    assert site.http.get("/status", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert site.http.post("/v1/completions", content=b"{").json()["error"]["code"] == "invalid_json"
    assert site.http.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert site.http.get("/v1/models/a%20b%3F%C3%A9?x=%ff").json()["error"]["code"] == "model_not_found"


def test_a_replicas_own_port_requires_the_routers_token(site, on_loop):
    async def hello(scope, receive, send):
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def start():
        return Listener(guarded, "127.0.0.1", 0)

    guarded = RequireRouterToken(hello)
    listener = on_loop(start())
    url = f"http://127.0.0.1:{listener.port}"
    site.update(report(0, url, guarded.token))
    assert (site.http.get("/plan").status_code, site.http.get(f"{url}/plan").status_code) == (204, 403)
    on_loop(listener.close())


def chat(*contents, key="messages"):
    turns = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]
    return prefix_hashes(json.dumps({key: turns}).encode())


def test_a_later_turn_shares_the_earlier_ones_hashes_however_a_client_wraps_it():
    marked = [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]
    assert chat(marked) == chat("hi", None, "more")[:1] == prefix_hashes(b'{"input": "hi"}') == chat("hi", key="input")
    assert not set(chat("ho", None, "more")) & set(chat("hi", None, "more"))
    for prompt in ("x" * 600, [7] * 150):
        short, long = (prefix_hashes(json.dumps({"prompt": each}).encode()) for each in (prompt, prompt * 2))
        assert len(short) == 2 and long[:2] == short


@pytest.mark.parametrize(
    "body", [{"prompt": "x" * 600}, {"prompt": [7] * 150}, {"input": "hi"}, {"messages": [{"content": "hi"}]}]
)
def test_requests_with_different_cache_salts_share_no_prefix(body):
    def route(salt):
        hashes = prefix_hashes(json.dumps(body | {"cache_salt": salt}).encode())
        with replica_set.track(replica := replica_set.ranked(hashes)[0], hashes):
            return replica.report.index

    replica_set = ReplicaSet(lambda: 0)
    for index in range(3):
        replica_set.update(report(index))
    assert [route(salt) for salt in ("alice", "bob", None, "bob", "alice", "alice")] == [0, 1, 2, 1, 0, 0]


def test_a_router_without_a_key_refuses_foreign_origins_and_hosts(on_loop):
    router = object.__new__(Router)

    async def start():
        await router.__init__(AppConfig.parse({"model": "m"}), None, None)
        return Listener(router.__serve_build_asgi_app__(), "127.0.0.1", 0)

    listener = on_loop(start())
    with httpx.Client(base_url=f"http://127.0.0.1:{listener.port}", timeout=60, trust_env=False) as http:
        for path in ("/v1/completions", "/replicas/0/v1/completions"):
            sent = [{}, {"Origin": "https://other.example"}, {"Host": "other.example"}]
            assert [http.post(path, json=HELLO, headers=each).status_code for each in sent] == [503, 403, 403]
    on_loop(listener.close())
    on_loop(router.__del__())


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"messages": [1]}', b'{"prompt": "\xff"}', b'{"a":' * 10**5])
def test_a_body_of_another_shape_has_no_prefix(body):
    assert prefix_hashes(body) == []


def test_a_chat_stays_with_its_replica_unless_that_is_full_silent_or_new():
    now = 0
    replica_set = ReplicaSet(lambda: now)

    def route(hashes):
        with replica_set.track(replica := replica_set.ranked(hashes)[0], hashes):
            return replica.report.index

    replica_set.update(report(0))
    replica_set.update(report(1))
    first, second = replica_set.by_index()
    assert [route(chat("shared", each)) for each in "abc"] == [0, 1, 0]
    later = chat("shared", "c", "more")
    with replica_set.track(first, []):
        assert replica_set.ranked(later) == [first, second]
        with replica_set.track(first, []):
            assert replica_set.ranked(later) == [second, first]
    now = 6
    replica_set.update(report(1))
    assert replica_set.ranked(later) == [second, first]
    now = 31
    assert replica_set.ranked(later) == [second]
    replica_set.update(report(1))
    replica_set.update(report(0, token="second"))
    assert (route([]), route(later)) == (0, 1)
