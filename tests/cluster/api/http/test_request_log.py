"""The request log, and the choice of a model by name, over HTTP with a scripted engine."""

import json
import re
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engines.engine import plan_for
from support.oracles.monitoring import samples
from support.servers.api import eventually
from support.servers.pool import serving_pool
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.process import event_log
from tandem.cluster.process.event_log import EventLog, EventReader

HOSTILE = 'x" status=200\ntime=1 \x1b[2J\x9b\N{LINE SEPARATOR}\N{RIGHT-TO-LEFT OVERRIDE} é'


@pytest.fixture(scope="module")
def plan(model):
    return plan_for(model.gguf, ctx_size=1024)


@pytest.fixture(scope="module")
def shared(plan, tmp_path_factory):
    with serving_pool(plan, ["a", "b"], log_file=tmp_path_factory.mktemp("log") / "new" / "requests.log") as server:
        yield server


@pytest.fixture
def server(shared):
    shared.log_file.write_text("")
    return shared


def lines(server, count):
    eventually(lambda: server.log_file.read_text().count("\n") == count)
    return server.log_file.read_text().splitlines()


def fields(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


def complete(server, name, **body):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.http.post, "/v1/completions", json={"model": name, "prompt": [5] * 100} | body)
        script = server.scripts[server.pool.find(name).name]
        request = script.hear()
        script.say(request, [5], cached=64)
        script.say(request, [5] * 4, draft=[5] * 4, accepted=3)
        script.say(request, [5], finish="length")
        return answer.result()


def test_a_line_has_the_requests_figures_and_not_its_prompt(server):
    response = complete(server, "B.gguf", prompt="secret " * 40)
    answer, line = response.json(), fields(*lines(server, 1))
    assert 0 < float(line.pop("first_token_ms")) <= float(line.pop("total_ms"))
    assert float(line.pop("tokens_per_second")) == pytest.approx(answer["timings"]["predicted_per_second"], abs=0.06)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z", line.pop("time"))
    assert line == {
        "id": answer["id"],
        "path": "/v1/completions",
        "model": "b",
        "status": "200",
        "prompt_tokens": str(answer["usage"]["prompt_tokens"]),
        "cached_tokens": "64",
        "generated_tokens": "6",
        "draft_acceptance": "0.75",
        "finish": "length",
    }
    assert (
        response.headers["x-request-id"]
        == server.http.get("/status").json()["recent_requests"][0]["id"]
        == answer["id"]
    )
    assert server.log_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", [HOSTILE, "../a", "/a", "a/", "org/repo", "x" * 10**6], ids=range(6))
def test_an_unknown_name_gets_404_and_stays_text_in_the_log(server, name):
    response = server.http.post("/v1/chat/completions", json={"model": name, "messages": []})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    (line,) = lines(server, 1)
    assert line.isprintable()
    assert (fields(line)["status"], fields(line)["error"]) == ("404", "model_not_found")
    logged = re.search(r"model=(.*) status=404", line)[1]
    assert (json.loads(logged) if logged[0] == '"' else logged) == name[:100]


@pytest.mark.parametrize("body", [{}, {"model": ["a"]}, {"model": ""}])
def test_a_request_must_name_one_of_several_models(server, body):
    response = server.http.post("/v1/completions", json={"prompt": "x"} | body)
    assert (response.status_code, "`a`, `b`" in response.text) == (400, True)
    assert fields(*lines(server, 1))["error"] == "invalid_value"


def leave_early(server, body, when):
    content = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content))
        client.sendall(content)
        when()


def test_a_stream_holds_its_model_until_it_ends_and_a_client_that_leaves_does_not_swap_it(server):
    a, b = server.pool.models.values()

    def ask_for_the_other_model():
        request = server.scripts["a"].hear()
        server.scripts["a"].say(request, [5])
        leave_early(server, {"model": "b", "prompt": [5]}, lambda: eventually(lambda: a.state == "unloading"))
        eventually(lambda: a.state == "loaded")

    leave_early(server, {"model": "a", "prompt": [5], "stream": True}, ask_for_the_other_model)
    server.scripts["a"].hear()  # This is the cancellation.
    waited, streamed = map(fields, lines(server, 2))
    assert (waited["status"], streamed["status"], streamed["finish"]) == ("499", "200", "cancelled")
    assert (a.users, b.state) == (0, "unloaded")


def test_each_model_has_its_own_status_and_metrics(server):
    complete(server, "a")
    before = samples(server.http.get("/metrics").text)
    assert server.http.post("/models/load", json={"model": "b"}).json() == {"success": True}
    complete(server, "b")
    after = samples(server.http.get("/metrics").text)
    for name, grown, loaded in (("a", 0, 0), ("b", 6, 1)):
        key = "tandem_generated_tokens_total", (("model", name),)
        assert (after[key] - before[key], after["tandem_model_loaded", key[1]]) == (grown, loaded)
    latest, other = server.http.get("/status").json(), server.http.get("/status?model=a").json()
    assert (latest["model"], other["model"], other["actors"], other.keys()) == ("b", "a", [], latest.keys())
    assert [(card.id, card.status["value"]) for card in server.client.models.list()] == [
        ("a", "unloaded"),
        ("b", "loaded"),
    ]


def test_no_get_loads_a_model_and_tokenising_does_not_wake_one(plan):
    with serving_pool(plan, ["a"]) as server:
        paths = ["/props", "/plan", "/status", "/metrics", "/health", "/v1/models"]
        assert [server.http.get(f"{path}?model=a").status_code for path in paths] == [400, 404, 200, 200, 200, 200]
        for path in ("/tokenize", "/models/unload", "/tokenize"):
            assert server.http.post(path, json={"model": "a", "content": "x"}).status_code == 200
        assert server.http.get("/props?model=a").json()["is_sleeping"]
        assert server.pool.models["a"].loader.device.events == ["+a", "-a"]


def test_a_malformed_request_gets_its_usual_error_and_loads_nothing(plan):
    bodies = {
        "/v1/chat/completions": {"messages": 5},
        "/v1/completions": {"prompt": "x", "mirostat": 2},
        "/v1/messages": {"messages": [{}]},
        "/v1/embeddings": {},
        "/tokenize": {},
    }
    with serving_pool(plan, ["a", "b"]) as server:
        server.http.post("/models/load", json={"model": "a"})
        for path, body in bodies.items():
            loaded, other = (server.http.post(path, json=body | {"model": name}) for name in "ab")
            assert (other.status_code, other.json()) == (400, loaded.json())
        assert server.pool.models["a"].loader.device.events == ["+a"]


def test_prompts_are_logged_when_asked_for(plan, oracle, tmp_path):
    settings = dict(log_jsonl=True, enable_log_requests=True, max_log_len=30, log_prompts_dir=tmp_path / "prompts")
    with serving_pool(plan, ["a"], log_file=tmp_path / "log", **settings) as server:
        complete(server, "a", prompt=oracle.encode(HOSTILE * 3).ids)
        (line,) = lines(server, 1)
        assert "prompt" not in server.http.get("/status").json()["recent_requests"][0]
    assert line.isprintable()
    assert json.loads(line)["prompt"] == HOSTILE[:30]
    (file,) = (tmp_path / "prompts").iterdir()
    assert (file.read_bytes().decode(), json.loads(line)["id"] in file.name) == (HOSTILE * 3, True)


def test_a_log_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match="Is a directory"):
        Config.parse({"model": "m", "log_file": tmp_path}).check_log_files()


def test_the_consoles_file_does_not_grow_and_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "_ROTATED_BYTES", 200)
    (tmp_path / "launcher.lock").touch()
    reader, events, read = EventReader(tmp_path / "events"), EventLog(tmp_path / "events"), []
    for number in range(100):
        events.request(str(number))
        read += reader.read()
    assert [event.text for event in read + reader.read()] == list(map(str, range(100)))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 400
