"""What a real server contacts, opens and logs, observed from inside its own network namespace."""

import ipaddress
import os
import re
import socket
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from support.machines.sealed import ADDRESS, in_sealed_network
from support.models.tiny import tiny_model
from support.servers.server import Endpoint, Server, eventually, tandem
from tandem.cluster.process.paths import cache_folder

KEY, PRIVATE = "a-key-that-must-stay-secret", "words-that-must-stay-private"
DASHBOARD_PORT = 8265
CALLS = [f"/ray.serve.ASGIService/HandleRequest{a}{b}" for a in ("", "WithRejection") for b in ("", "Streaming")]


@pytest.fixture
def environment(tmp_path):
    """Return a new user's environment, without the settings that keep the other tests' Ray on loopback."""
    kept = {name: value for name, value in os.environ.items() if not re.match(r"RAY_|HF_|.*_PROXY$", name.upper())}
    return kept | {"HOME": str(tmp_path), "TANDEM_CACHE": str(cache_folder())}


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_stays_on_loopback_guards_its_other_ports_and_logs_neither_key_nor_prompt(environment, everything):
    """`everything` adds a draft actor and Ray's dashboard."""
    seen = in_sealed_network(observe_serving, str(tiny_model("qwen3", 2).gguf), everything, environment=environment)
    assert seen["contacted"] == []
    assert seen["open"], "Serve's replica no longer opens a port: docs/guide/security.md says that it does"
    for port, answers in seen["open"].items():
        assert answers["no token"] == answers["another token"] == ["UNAUTHENTICATED"] * len(CALLS)
        assert answers["the token"] not in ("UNAUTHENTICATED", "UNAVAILABLE", "UNIMPLEMENTED")
        assert f"{ADDRESS}:{port}" in seen["contacted with the probes"]  # This shows that the recording works.
    assert seen["read"] > 10
    assert seen["leaks"] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "deploy"])
def test_an_api_beyond_loopback_without_a_key_is_warned_of(environment, command, tmp_path):
    environment |= {"TANDEM_CACHE": str(tmp_path / "cache"), "TANDEM_KERNELS": "reference"}
    output = in_sealed_network(start_exposed, str(tiny_model("qwen3", 2).gguf), command, environment=environment)
    assert output.count("http://0.0.0.0:8000 is open beyond this machine with no API key") == 1


def observe_serving(packets, model, everything):
    flags = ["-m", model, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-c", "256"]
    with Server(*flags, *["-md", model, "--dashboard-port", DASHBOARD_PORT] * everything, api_key=KEY) as server:
        chat = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 8}
        assert server.post("/v1/chat/completions", chat)["timings"]["predicted_n"]
        for refused in ({"temperature": PRIVATE}, {"messages": [{"role": "user", "content": PRIVATE * 99}]}):
            assert server.request("/v1/chat/completions", chat | refused)[0] == 400
        assert Endpoint(server.port, api_key=KEY + "!").request("/v1/chat/completions", chat)[0] == 401

        token = (Path.home() / ".ray/auth_token").read_text()
        texts = {path: server.text(path) for path in ("/status", "/plan", "/metrics", "/openapi.json")}
        texts |= _dashboards_pages(token) if everything else {}
        texts |= {f"command {each.pid}": " ".join(each.cmdline()) for each in server.processes()}
        logs = Path(re.search(r"logs are in (\S+)\. ", server.output)[1])
        texts |= {str(path): path.read_text(errors="replace") for path in logs.rglob("*") if path.is_file()}

        contacted = packets.beyond_loopback()
        answers = {port: _probe(port, token) for port in _open_beyond_loopback()}
        eventually(lambda: not answers or packets.beyond_loopback() != contacted, 30)
        probed = packets.beyond_loopback()
        assert server.press_ctrl_c() == 0
        texts["console"] = server.output
    return {
        "contacted": contacted + [each for each in packets.beyond_loopback() if not each.startswith(f"{ADDRESS}:")],
        "contacted with the probes": probed,
        "open": answers,
        "read": len(texts),
        "leaks": [name for name, text in texts.items() if KEY in text or PRIVATE in text],
    }


def start_exposed(packets, model, command):
    if command == "serve":
        with Server("-m", model, "--host", "0.0.0.0", port=8000) as server:
            return server.output
    application = {"import_path": "tandem.cluster.app:build", "args": {"model": model}}
    config = Path.home() / "serve.yaml"
    config.write_text(yaml.safe_dump({"http_options": {"host": "0.0.0.0"}, "applications": [application]}))
    done = tandem("deploy", config)
    tandem("undeploy")
    return done.stdout + done.stderr


def _open_beyond_loopback():
    """Return the ports that any process in the namespace has open. A UDP port would fail the probe."""
    waiting = [each for each in psutil.net_connections() if each.status == "LISTEN" or each.type == socket.SOCK_DGRAM]
    addresses = [(ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")), each.laddr.port) for each in waiting]
    return sorted({port for host, port in addresses if not host.is_loopback})


def _probe(port, token):
    def call(name, token):
        with grpc.insecure_channel(f"{ADDRESS}:{port}") as channel:
            try:
                list(channel.unary_stream(name)(b"", 60, [("authorization", f"Bearer {token}")] if token else []))
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    refused = {name: [call(each, sent) for each in CALLS] for name, sent in [("no token", ""), ("another token", "x")]}
    return refused | {"the token": call(CALLS[0], token)}


def _dashboards_pages(token):
    def page(path):
        request = urllib.request.Request(f"http://127.0.0.1:{DASHBOARD_PORT}{path}")
        request.add_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read().decode()

    assert Endpoint(DASHBOARD_PORT).request("/api/jobs/")[0] == 401
    states = [f"/api/v0/{kind}?detail=1" for kind in ("actors", "tasks", "workers", "jobs", "runtime_envs")]
    return {path: page(path) for path in ("/api/jobs/", "/api/serve/applications/", "/nodes?view=summary", *states)}
