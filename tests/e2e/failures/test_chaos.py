"""Actors are killed and frozen under 16 streams, in float32. `-s` shows each fault and the timings."""

import os
from contextlib import contextmanager
from statistics import median

import pytest

from support.models.tiny import quantised, tiny_model
from support.servers.chaos import FREEZE, KILL, draw_faults, run_chaos
from support.servers.server import Server


@contextmanager
def chaos_server(split_mode, *flags):
    model = tiny_model("qwen3", 2)
    files = "-m", model.gguf, "-md", quantised(model, ["Q4_0"])
    layout = "--device", "cpu:0,cpu:1", "-sm", split_mode, "-np", 16, "-c", 4096, "-ub", 128, "-ctk", "f32"
    with Server(*files, *layout, *flags, env={"TANDEM_DRAFT_DEADLINE": "1"}) as server:
        try:
            yield server
        finally:
            print(*(line for line in server.output.splitlines() if "Warning" in line), sep="\n")


def assert_only_faults_caused_restarts(server, faults):
    restarts = server.get("/status")["restarts"]["shard"]
    shard_faults = [fault for fault in faults if fault.actor.startswith("shard")]
    assert sum(fault.after_tokens is not None for fault in shard_faults) <= restarts <= len(shard_faults)


def test_replies_survive_three_faults():
    with chaos_server("layer", "--hang-timeout", 2) as server:
        faults = draw_faults(server, 3, seed=9)
        assert {(fault.actor[:5], fault.signal) for fault in faults} >= {("shard", FREEZE), ("draft", FREEZE)}
        assert run_chaos(server, faults, seed=0, prompts=8).requests >= 16
        assert_only_faults_caused_restarts(server, faults)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_replies_survive_a_hundred_faults():
    seed = int(os.environ.get("TANDEM_CHAOS_SEED", 0))
    with chaos_server("tensor") as server:
        faults = draw_faults(server, 100, seed)
        stats = run_chaos(server, faults, seed)
        print(f"{stats.requests} replies, {stats.tokens} tokens; {stats.near_ties} prompts left out for near ties")
        print(f"{sum(fault.after_tokens is None for fault in faults)} faults came during a restart")
        for role in ("shard", "draft"):
            for sent in (KILL, FREEZE):
                times = [time for fault, time in stats.noticed if fault.actor.startswith(role) and fault.signal == sent]
                print(
                    f"{len(times)} {sent.name} to a {role}: noticed in {median(times):.1f} s, {max(times):.1f} at most"
                )
        print(f"outages: {median(stats.outages):.1f} s, {max(stats.outages):.1f} at most")
        assert_only_faults_caused_restarts(server, faults)
