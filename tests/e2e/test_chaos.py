"""Actors are killed and frozen under 16 streams, in float32. `-s` shows each blow, and the figures."""

import os
from contextlib import contextmanager
from statistics import median

import pytest

from support.chaos import FREEZE, KILL, draw_blows, run_chaos
from support.server import Server
from support.tiny import quantised, tiny_model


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


def assert_only_blows_caused_restarts(server, blows):
    restarts = server.get("/status")["restarts"]["shard"]
    shard_blows = [blow for blow in blows if blow.actor.startswith("shard")]
    assert sum(blow.after_tokens is not None for blow in shard_blows) <= restarts <= len(shard_blows)


def test_a_short_run():
    with chaos_server("layer", "--hang-timeout", 2) as server:
        blows = draw_blows(server, 3, seed=9)
        assert {(blow.actor[:5], blow.signal) for blow in blows} >= {("shard", FREEZE), ("draft", FREEZE)}
        assert run_chaos(server, blows, seed=0, prompts=8).requests >= 16
        assert_only_blows_caused_restarts(server, blows)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_hundred_blows():
    seed = int(os.environ.get("TANDEM_CHAOS_SEED", 0))
    with chaos_server("tensor") as server:
        blows = draw_blows(server, 100, seed)
        tally = run_chaos(server, blows, seed)
        print(f"{tally.requests} replies, {tally.tokens} tokens; {tally.near_ties} prompts left out for near ties")
        print(f"{sum(blow.after_tokens is None for blow in blows)} blows fell during a restart")
        for role in ("shard", "draft"):
            for sent in (KILL, FREEZE):
                times = [time for blow, time in tally.noticed if blow.actor.startswith(role) and blow.signal == sent]
                print(
                    f"{len(times)} {sent.name} to a {role}: noticed in {median(times):.1f} s, {max(times):.1f} at most"
                )
        print(f"outages: {median(tally.outages):.1f} s, {max(tally.outages):.1f} at most")
        assert_only_blows_caused_restarts(server, blows)
