"""Kills and freezes a test server's actors in a seeded order, while clients stream from it."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from support.servers.server import living

KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP

_NEAR_TIE = 1e-3  # A resumed reply is recomputed by a prefill, whose float32 sums differ by about 1e-5.
_MAX_TOKENS_BETWEEN = 800
_POLL_SECONDS, _MAX_WAIT_SECONDS = 0.4, 900


def stream_tokens(server, body, on_tokens=lambda tokens: None):
    """Return a streamed completion's token ids, and fail unless the stream is complete."""

    def read(response):
        tokens, finish = [], None
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                assert "error" not in event, event
                for choice in event["choices"]:
                    tokens += choice["token_ids"]
                    finish = choice["finish_reason"]
                    on_tokens(choice["token_ids"])
        assert finish and line.strip() in (b"", b"data: [DONE]")
        return tokens

    status, tokens = server.request("/v1/completions", body | {"stream": True, "return_token_ids": True}, read)
    assert status == 200, (status, tokens)
    return tokens


def actor_process(server, name):
    """Return the named actor's process, or None. It is always a descendant of this server."""
    pids = [each["pid"] for each in server.get("/status")["actors"] if each["name"] == name and each["state"] != "dead"]
    with suppress(psutil.NoSuchProcess):
        for process in living(map(psutil.Process, filter(None, pids))):
            assert server.process.pid in [parent.pid for parent in process.parents()]
            return process
    return None


@dataclass(frozen=True)
class Fault:
    actor: str
    signal: int
    after_tokens: int | None  # The signal follows this many tokens, or comes during the restart if None.


def draw_faults(server, count, seed):
    draw, names, faults = random.Random(seed), [actor["name"] for actor in server.get("/status")["actors"]], []
    for _ in range(count):
        restarts = faults and faults[-1].actor.startswith("shard") and faults[-1].after_tokens is not None
        pause = None if restarts and draw.random() < 0.15 else draw.randrange(_MAX_TOKENS_BETWEEN)
        faults.append(Fault(draw.choice(names), draw.choice([KILL, FREEZE]), pause))
    return faults


@dataclass
class Stats:
    requests: int = 0
    tokens: int = 0
    near_ties: int = 0  # This many prompts were left out because of a near tie.
    # Each entry is a fault and the seconds until the server showed it.
    noticed: list = field(default_factory=list)
    outages: list = field(default_factory=list)  # Each entry is the seconds for which /health failed.


def run_chaos(server, faults, seed, streams=16, prompts=32, say=print):
    """Inject the faults. Every reply must be complete, and equal to the one that the server gave undisturbed."""
    stats, lock, over = Stats(), threading.Lock(), threading.Event()
    cases = _undisturbed(server, random.Random(seed), prompts)
    stats.near_ties = prompts - len(cases)

    def count(tokens):
        with lock:
            stats.tokens += len(tokens)

    def client(draw):
        while not over.is_set():
            body, expected = draw.choice(cases)
            assert stream_tokens(server, body, count) == expected
            with lock:
                stats.requests += 1

    with ThreadPoolExecutor(streams) as pool:
        clients = [pool.submit(client, random.Random(f"{seed} {index}")) for index in range(streams)]

        def until(condition):
            deadline = time.monotonic() + _MAX_WAIT_SECONDS
            while not (value := condition()):
                assert time.monotonic() < deadline
                assert not [each.result() for each in clients if each.done()]
                time.sleep(_POLL_SECONDS)
            return value

        try:
            for index, (fault, following) in enumerate(zip(faults, [*faults[1:], None], strict=True), 1):
                seconds = _inject(server, fault, stats, until)
                stats.noticed.append((fault, seconds))
                say(f"{index}: {fault.signal.name} to {fault.actor}, seen in {seconds:.1f} s; {stats.requests} replies")
                if not server.healthy() and not (following and following.after_tokens is None):
                    began = time.monotonic()
                    until(server.healthy)
                    stats.outages.append(time.monotonic() - began)
        except BaseException:
            server.close()  # Otherwise the clients would wait for it.
            raise
        finally:
            over.set()
    for each in clients:
        each.result()
    return stats


def _undisturbed(server, draw, count):
    def case(body):
        (choice,) = server.post("/v1/completions", body | {"logprobs": 2, "return_token_ids": True})["choices"]
        gaps = [max(top.values()) - min(top.values()) for top in choice["logprobs"]["top_logprobs"]]
        return (body, choice["token_ids"]) if min(gaps) > _NEAR_TIE else None

    rules = {"temperature": 0, "ignore_eos": True}
    bodies = [
        {"prompt": draw.choices(range(20, 500), k=draw.randint(1, 200)), "max_tokens": draw.randint(20, 200), **rules}
        for _ in range(count)
    ]
    with ThreadPoolExecutor(16) as pool:
        return list(filter(None, pool.map(case, bodies)))


def _inject(server, fault, stats, until):
    """Inject a fault.

    Return the seconds until /health fails or, if it cannot show the fault, until the process is gone.
    """
    if fault.after_tokens is not None:
        goal = stats.tokens + fault.after_tokens
        until(lambda: stats.tokens >= goal)

    def hit():
        with suppress(psutil.NoSuchProcess):
            if victim := actor_process(server, fault.actor):
                shows = fault.actor.startswith("shard") and server.healthy()
                victim.send_signal(fault.signal)
                return victim, shows, time.monotonic()

    victim, shows_in_health, began = until(hit)
    until(lambda: not server.healthy() if shows_in_health else not living([victim]))
    seconds = time.monotonic() - began
    until(lambda: not living([victim]))
    return seconds
