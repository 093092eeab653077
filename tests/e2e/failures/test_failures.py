"""Faults injected into running workers, and the ways in which a server shuts down."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.models.tiny import tiny_model
from support.servers.chaos import actor_process, stream_tokens
from support.servers.server import Server, eventually, living
from tandem.cluster.local_ray import local_ray

pytestmark = pytest.mark.slow

HANG_SECONDS, POISON = 3, 499

# Ray's workers import this first. A test arms a fault by making a file, which the first process to meet it removes.
FAULTS = f"""
import os, threading, time
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.drafters.simple import ModelDrafter
from tandem.workers.engine.core import EngineCore

def armed(name):
    try:
        os.remove(os.path.join(os.path.dirname(__file__), name))
        return True
    except FileNotFoundError:
        return False

def compute(seconds, holding_the_gil):
    import sys
    sys.setswitchinterval(1000 if holding_the_gil else 0.005)
    time.sleep(0.1)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    sys.setswitchinterval(0.005)

def faulty_all_reduce(self, *arguments, **named):
    if armed("deadlock"):
        threading.Event().wait()
    for name in ("slow", "slow and silent"):
        if armed(name):
            compute({3 * HANG_SECONDS}, "silent" in name)
    return right_all_reduce(self, *arguments, **named)

def faulty_propose(self, ask):
    assert not armed("draft asserts"), "a drafter's own fault"
    if armed("draft deadlocks"):
        threading.Event().wait()
    return dict.fromkeys(ask.lengths, [10**6]) if armed("draft rubbish") else right_propose(self, ask)

def faulty_launch(self, scheduled):
    if any(run.tokens[:3] == [{POISON}] * 3 for run in scheduled.step.spans):
        os.abort()
    return right_launch(self, scheduled)

right_all_reduce, Collectives.all_reduce = Collectives.all_reduce, faulty_all_reduce
right_propose, ModelDrafter.propose = ModelDrafter.propose, faulty_propose
right_launch, EngineCore._launch = EngineCore._launch, faulty_launch
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "faults.py").write_text(FAULTS)
    return folder


@pytest.fixture(scope="module")
def server(model, faults):
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(faults), os.environ.get("PYTHONPATH")])),
        "RAY_preload_python_modules": "faults",
        "TANDEM_DRAFT_DEADLINE": "1",
    }
    flags = "--device", "cpu:0,cpu:1", "-sm", "tensor", "-ctk", "f32", "--hang-timeout", HANG_SECONDS
    with Server("-m", model.gguf, "-md", model.gguf, "--draft-min", 2, "--draft-max", 2, *flags, env=env) as running:
        yield running


def greedy(prompt, max_tokens=16):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def restarts(server):
    return server.get("/status")["restarts"]


@pytest.mark.parametrize("fault", ["slow", "slow and silent"])
def test_a_step_that_takes_three_times_the_timeout_is_no_hang(server, faults, model, fault):
    before = restarts(server)
    (faults / fault).touch()
    assert stream_tokens(server, greedy(model.cases[1].prompt)) == model.cases[1].tokens
    assert not (faults / fault).exists()
    assert restarts(server) == before


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("draft asserts", "a drafter's own fault"),
        ("draft deadlocks", "draft on cpu:0: a step has made no progress"),
        ("draft rubbish", "that the target does not have"),
    ],
)
def test_a_faulty_drafter_changes_nothing_and_is_replaced(server, faults, model, fault, warning):
    before, case = restarts(server), model.cases[1]
    (faults / fault).touch()
    assert stream_tokens(server, greedy(case.prompt)) == case.tokens
    server.wait_for(warning)
    eventually(lambda: restarts(server) == before | {"draft": before["draft"] + 1})
    eventually(lambda: server.post("/v1/completions", greedy(case.prompt))["timings"]["draft_n_accepted"])


def test_a_rank_that_never_reaches_a_collective_is_noticed(server, faults, model):
    (faults / "deadlock").touch()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(stream_tokens, server, greedy(case.prompt)) for case in model.cases]
        eventually(lambda: server.request("/health")[0] == 503)
        assert [reply.result() for reply in replies] == [case.tokens for case in model.cases]
    assert re.search(r"shard 0 on cpu:0: a step has made no progress for \d s", server.output)


def test_a_request_that_kills_the_leader_fails_alone(server, model):
    bodies = [greedy(case.prompt, 300) for case in model.cases[:2]]
    expected, started = [stream_tokens(server, body) for body in bodies], threading.Event()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(stream_tokens, server, body, lambda tokens: started.set()) for body in bodies]
        started.wait()
        status, answer = server.request("/v1/completions", greedy([POISON] * 3))
        assert [reply.result() for reply in replies] == expected
    assert status == 500 and "ran this request alone" in answer
    eventually(server.healthy)


@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_refuses_new_requests_and_waits_for_the_others_until_the_timeout(model, in_time):
    flags = "--device", "cpu:0", "--hang-timeout", 600, "--drain-timeout", 300 if in_time else 1
    with Server("-m", model.gguf, *flags) as server, ThreadPoolExecutor() as pool:
        shard, case = actor_process(server, "shard 0 on cpu:0"), model.cases[0]
        shard.suspend()
        reply = pool.submit(server.request, "/v1/completions", greedy(case.prompt) | {"return_token_ids": True})
        time.sleep(2)
        server.process.terminate()
        if in_time:
            eventually(lambda: server.request("/health")[0] == 503)
            status, answer = server.request("/v1/completions", greedy(case.prompt))
            assert status == 503 and "shutting down" in answer
            shard.resume()
            assert reply.result()[1]["choices"][0]["token_ids"] == case.tokens
        else:
            assert reply.result()[0] == 503
        assert server.process.wait(90) == 0
        assert server.processes() == []
        assert "Traceback" not in server.output and not (in_time and "A worker died" in server.output)


def test_after_sigkill_no_process_is_left_not_even_a_frozen_one(model):
    with Server("-m", model.gguf, "--device", "cpu:0,cpu:1", "--hang-timeout", 600) as server:
        shards = [actor_process(server, f"shard {rank} on cpu:{rank}") for rank in range(2)]
        shards[0].suspend()
        server.processes()
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: not set(shards) & set(server.processes()), 20)
        # Ray's two agents may first try to report the node's death, until their connection times out.
        eventually(lambda: not server.processes(), 180)


def test_after_sigkill_on_the_users_cluster_the_application_removes_itself(model, tmp_path):
    from ray import serve

    with local_ray() as cluster:
        flags = "--device", "cpu:0", "--address", cluster.address
        with Server("-m", model.gguf, *flags, api_key="a key", env={"TMPDIR": str(tmp_path)}) as server:
            (shard,) = [psutil.Process(actor["pid"]) for actor in server.get("/status")["actors"]]
            assert list(tmp_path.glob("tandem-*/api-key"))
            server.process.send_signal(signal.SIGKILL)
            eventually(lambda: not living([shard]), 60)
            eventually(lambda: not serve.status().applications)
            assert server.request("/health")[0] == 0
            assert not list(tmp_path.glob("tandem-*/api-key"))
