"""The tiny Qwen3.5 under a tensor split, with hidden-state drafters, behind a real server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.draft_models.drafters import tiny_drafter, with_mtp
from support.models.tiny import tiny_model
from support.servers.chaos import actor_process, stream_tokens
from support.servers.server import Server

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@contextmanager
def qwen35_server(flags):
    target = tiny_model("qwen35")
    flags = [word.format(dflash2=tiny_drafter("dflash2", target).gguf) for word in flags.split()]
    flags += ["-m", with_mtp(target).gguf, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-ts", "1,1", "-c", "1k"]
    with Server(*flags, "-ctk", "f32", "--spec-draft-n-min", 3, "--spec-draft-n-max", 3) as server:
        yield server


@pytest.fixture(scope="module")
def server():
    with qwen35_server("-md {dflash2} --shared-head mirror") as running:
        yield running


def assert_matches_transformers_and_caches_the_prompt(server, shared_head, draft_devices):
    case, draft = tiny_model("qwen35").cases[3], server.get("/plan")["draft"] or {}
    assert (draft.get("shared_head"), len(draft.get("devices", ()))) == (shared_head, draft_devices)
    for cached in (0, 256):
        answer = server.post("/v1/completions", {"prompt": case.prompt, "max_tokens": len(case.tokens), **GREEDY})
        assert answer["choices"][0]["token_ids"] == case.tokens
        assert answer["timings"]["cache_n"] == cached
        assert answer["timings"]["draft_n"] > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "shared_head", "draft_devices"),
    [("-md {dflash2} --shared-head copy --split-mode-draft layer", "copy", 2), ("--spec-type draft-mtp", None, 0)],
)
def test_each_other_drafter_placement_gives_transformers_tokens(flags, shared_head, draft_devices):
    with qwen35_server(flags) as server:
        assert_matches_transformers_and_caches_the_prompt(server, shared_head, draft_devices)


def test_a_server_gives_transformers_tokens_and_does_not_prefill_a_prompt_twice(server):
    assert_matches_transformers_and_caches_the_prompt(server, "mirror", 1)


def test_a_stream_continues_after_a_shard_is_killed(server):
    case, started = tiny_model("qwen35").cases[1], threading.Event()
    shard, body = actor_process(server, "shard 1 on cpu:1"), {"prompt": case.prompt, "max_tokens": 200, **GREEDY}
    expected = stream_tokens(server, body)
    assert expected[: len(case.tokens)] == case.tokens
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stream_tokens, server, body, lambda tokens: started.set())
        assert started.wait(300)
        shard.kill()
        assert reply.result() == expected
    assert server.get("/status")["restarts"]["shard"] == 1
