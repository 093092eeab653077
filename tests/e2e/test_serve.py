"""One real server, as `make serve` starts it on a machine without a GPU. The tests run in order: the last stops it."""

import ipaddress
import os
import re
import signal
import socket
from pathlib import Path

import openai
import psutil
import pytest

from support.servers.server import DRAFT, TARGET, Server, eventually, tandem

KEY = "a-key-that-must-stay-secret"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 48, "temperature": 0}


@pytest.fixture(scope="module")
def server():
    flags = ["-m", TARGET, "-md", DRAFT, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-c", "1k", "-ub", "64"]
    with Server(*flags, api_key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def counted(server):
    text = server.post("/v1/completions", COUNTING)["choices"][0]["text"]
    assert text.startswith(" 7, 8, 9, 10,")
    return text


def pids(server, role):
    return [actor["pid"] for actor in server.get("/status")["actors"] if actor["role"] == role]


def test_the_openai_client_gets_a_drafted_answer(server):
    reply = server.client().chat.completions.create(model=TARGET, messages=QUESTION, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
    assert reply.timings["draft_n_accepted"] > 0
    assert [model.id for model in server.client().models.list()] == [TARGET]


def test_a_prompt_sent_again_comes_from_the_prefix_cache(server):
    fields = dict(model=TARGET, prompt=list(range(1000, 1070)), temperature=0, max_tokens=3)
    cold, warm = (server.client().completions.create(n=n, **fields) for n in (1, 2))
    assert [(each.timings["cache_n"], each.timings["prompt_n"]) for each in (cold, warm)] == [(0, 70), (64, 6)]
    assert (warm.usage.prompt_tokens, warm.usage.prompt_tokens_details.cached_tokens) == (70, 64)
    assert warm.choices[1].text == cold.choices[0].text


def test_status_lists_two_shards_and_a_drafter(server):
    actors = server.get("/status")["actors"]
    assert [(actor["role"], actor["state"]) for actor in actors] == [("shard", "running")] * 2 + [("draft", "running")]
    assert [actor["device"] for actor in actors[:2]] == ["cpu:0", "cpu:1"]
    assert len({actor["pid"] for actor in actors} & {process.pid for process in server.processes()}) == 3
    assert all(actor["used_bytes"] > 0 for actor in actors)


def test_the_console_shows_the_plan_the_progress_and_the_url(server):
    for expected in ("tensor split over 2 devices", "Loading shard 1 on cpu:1", f"{server.url}/v1"):
        assert expected in server.output
    assert "Traceback" not in server.output


def test_the_bench_report_has_the_plan_and_figures_but_no_key_path_or_name(server):
    sizes = ["--prompt-tokens=4", "--output-tokens=10", "--prefill-tokens=8", "--only", "decode", "prefill", "--runs=1"]
    done = tandem("bench", "--url", server.url, "--api-key", KEY, "--report", *sizes)
    assert done.returncode == 0, done.stderr
    page, plan = done.stdout, server.get("/plan")
    assert re.findall(r"^## (\w+)", page, re.M) == ["Devices", "Routes", "Plan", "Figures"]
    for expected in ("| cpu:1 | CPU |", "through gloo", "tensor split over 2 devices", "1,024 tokens", "draft-simple"):
        assert expected in page
    assert float(re.search(r"^decode, 4 in, 10 out +([\d.]+)", page, re.M)[1]) > 0
    assert Path(plan["model"]).is_absolute() and "/" not in page.replace("tokens/s", "")
    for private in (KEY, "SmolLM2", "127.0.0.1", plan["devices"][0]["node"]):
        assert private not in page
    assert socket.gethostname() not in page.split()


def test_the_key_is_required_and_shows_nowhere(server):
    with pytest.raises(openai.AuthenticationError):
        server.client().with_options(api_key="another").models.list()
    logs = Path(re.search(r"logs are in (\S+)\. ", server.output)[1])
    files = [path for path in logs.rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []
    assert KEY not in server.output
    for process in server.processes():
        assert KEY not in " ".join(process.cmdline())  # Ray's job list holds its driver's command line.
        assert process.pid == server.process.pid or KEY not in process.environ().values()


def test_only_the_replicas_token_guarded_port_is_beyond_loopback(server):
    def is_loopback(address):
        return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback

    sockets = [(process, each) for process in server.processes() for each in process.net_connections()]
    beyond = [process.name() for process, each in sockets if each.status == "LISTEN" and not is_loopback(each.laddr)]
    assert [name.partition(":tandem")[0] for name in beyond] == ["ray::ServeReplica"]
    outward = {process.pid for process, each in sockets if each.raddr and not is_loopback(each.raddr)}
    assert outward <= {server.process.pid}  # The command itself asked the hub for the models.


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client warns about /v1/completions.
@pytest.mark.slow
def test_killing_the_drafter_mid_stream_keeps_the_output_and_it_comes_back(server, counted):
    (drafter,), shards = pids(server, "draft"), pids(server, "shard")
    stream = server.client().completions.create(model=TARGET, stream=True, **COUNTING)
    text = next(stream).choices[0].text
    os.kill(drafter, signal.SIGKILL)
    assert text + "".join(chunk.choices[0].text for chunk in stream if chunk.choices) == counted
    assert server.healthy()

    server.wait_for("Drafting again")
    assert pids(server, "draft") != [drafter]
    assert pids(server, "shard") == shards
    again = server.post("/v1/completions", COUNTING)
    assert again["choices"][0]["text"] == counted
    assert again["timings"]["draft_n_accepted"] > 0


@pytest.mark.slow
def test_a_dead_shard_fails_health_and_every_actor_restarts(server, counted):
    before = pids(server, "shard") + pids(server, "draft")
    os.kill(before[1], signal.SIGKILL)  # The idle leader cannot notice this one.
    eventually(lambda: server.request("/health")[0] == 503)
    eventually(server.healthy, 400)
    assert not any(map(psutil.pid_exists, before))
    assert server.post("/v1/completions", COUNTING)["choices"][0]["text"] == counted


def test_ctrl_c_leaves_no_process_and_no_files(server):
    logs = Path(re.search(r"logs are in (\S+)\. ", server.output)[1])
    assert len(server.processes()) > 5
    assert server.press_ctrl_c() == 0
    assert server.processes() == []
    assert not logs.exists()
    assert "Traceback" not in server.output
