"""Kills and freezes a test server's actors, by a seed, while clients stream from it."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from support.server import living

KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP

_NEAR_TIE = 1e-3  # A resumed reply is recomputed by a prefill, whose float32 sums differ by about 1e-5.
_MOST_TOKENS_BETWEEN = 800
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.4, 900


def stream_tokens(server, body, heard=lambda tokens: None):
    """A streamed completion's token ids. It fails unless the stream is whole."""

    def read(response):
        tokens, finish = [], None
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                assert "error" not in event, event
                for choice in event["choices"]:
                    tokens += choice["token_ids"]
                    finish = choice["finish_reason"]
                    heard(choice["token_ids"])
        assert finish and line.strip() in (b"", b"data: [DONE]")
        return tokens

    status, tokens = server.request("/v1/completions", body | {"stream": True, "return_token_ids": True}, read)
    assert status == 200, (status, tokens)
    return tokens


def actor_process(server, name):
    """None while it is not there. Only ever one of this server's own descendants."""
    pids = [each["pid"] for each in server.get("/status")["actors"] if each["name"] == name and each["state"] != "dead"]
    with suppress(psutil.NoSuchProcess):
        for process in living(map(psutil.Process, filter(None, pids))):
            assert server.process.pid in [parent.pid for parent in process.parents()]
            return process
    return None


@dataclass(frozen=True)
class Blow:
    actor: str
    signal: int
    after_tokens: int | None  # so many after the server is healthy again; None strikes as it restarts


def draw_blows(server, count, seed):
    draw, names, blows = random.Random(seed), [actor["name"] for actor in server.get("/status")["actors"]], []
    for _ in range(count):
        restarts = blows and blows[-1].actor.startswith("shard") and blows[-1].after_tokens is not None
        pause = None if restarts and draw.random() < 0.15 else draw.randrange(_MOST_TOKENS_BETWEEN)
        blows.append(Blow(draw.choice(names), draw.choice([KILL, FREEZE]), pause))
    return blows


@dataclass
class Tally:
    requests: int = 0
    tokens: int = 0
    near_ties: int = 0  # prompts that were left out for having one
    noticed: list = field(default_factory=list)  # each blow, and the seconds until the server showed it
    outages: list = field(default_factory=list)  # seconds for which /health failed


def run_chaos(server, blows, seed, streams=16, prompts=32, say=print):
    """Fails unless every reply is whole, and equal to the one that the server gave undisturbed."""
    tally, lock, over = Tally(), threading.Lock(), threading.Event()
    cases = _undisturbed(server, random.Random(seed), prompts)
    tally.near_ties = prompts - len(cases)

    def count(tokens):
        with lock:
            tally.tokens += len(tokens)

    def client(draw):
        while not over.is_set():
            body, expected = draw.choice(cases)
            assert stream_tokens(server, body, count) == expected
            with lock:
                tally.requests += 1

    with ThreadPoolExecutor(streams) as pool:
        clients = [pool.submit(client, random.Random(f"{seed} {index}")) for index in range(streams)]

        def until(condition):
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while not (value := condition()):
                assert time.monotonic() < deadline
                assert not [each.result() for each in clients if each.done()]
                time.sleep(_POLL_SECONDS)
            return value

        try:
            for index, (blow, following) in enumerate(zip(blows, [*blows[1:], None], strict=True), 1):
                seconds = _strike(server, blow, tally, until)
                tally.noticed.append((blow, seconds))
                say(
                    f"{index}: {blow.signal.name} to {blow.actor}, noticed in {seconds:.1f} s; {tally.requests} replies"
                )
                if not server.healthy() and not (following and following.after_tokens is None):
                    began = time.monotonic()
                    until(server.healthy)
                    tally.outages.append(time.monotonic() - began)
        except BaseException:
            server.close()  # Or the clients would wait for it.
            raise
        finally:
            over.set()
    for each in clients:
        each.result()
    return tally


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


def _strike(server, blow, tally, until):
    """The seconds until /health fails; where it will not, or does already, until the process has been removed."""
    if blow.after_tokens is not None:
        goal = tally.tokens + blow.after_tokens
        until(lambda: tally.tokens >= goal)

    def hit():
        with suppress(psutil.NoSuchProcess):
            if victim := actor_process(server, blow.actor):
                shows = blow.actor.startswith("shard") and server.healthy()
                victim.send_signal(blow.signal)
                return victim, shows, time.monotonic()

    victim, shows_in_health, began = until(hit)
    until(lambda: not server.healthy() if shows_in_health else not living([victim]))
    seconds = time.monotonic() - began
    until(lambda: not living([victim]))
    return seconds
