"""Send a server thousands of mixed requests, cancel a fifth of them, and check that it leaks no memory or pages.

python benchmarks/soak.py -m model.gguf [other flags of `tandem serve`]
"""

import argparse
import asyncio
import contextlib
import random
import re
import sys
from collections import Counter
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parent))

from monitored_server import MIB, MonitoredServer, monitoring, serving

_MAX_GROWTH = 0.02
_CANCELLED_EVERY = 5
_SETTLING_SECONDS = 30
_LONG_REPLY = 400  # A request of this length is still running when its client disconnects.


def random_request(rng: random.Random, cancelled: bool) -> tuple[str, dict]:
    """Return a route and a body. Texts and seeds never repeat, so that anything cached by them keeps growing."""

    def words(max_count: int) -> str:
        return " ".join(f"{rng.getrandbits(12):x}" for _ in range(rng.randint(1, max_count)))

    body = {"stream": rng.random() < 0.6, "max_tokens": _LONG_REPLY if cancelled else rng.randint(1, 24)}
    sampled = {"temperature": 0.8, "seed": rng.getrandbits(31)}
    body |= rng.choice([{"temperature": 0}, sampled | {"top_k": 20}, sampled | {"top_p": 0.9}])
    shared = f"You are assistant {rng.randrange(4)}. " + "Be brief. " * 12
    turns = [{"role": "user", "content": words(12)}]
    chat = {"messages": [{"role": "system", "content": shared}, *turns]}
    schema = {"type": "array", "items": {"enum": ["a", "b", rng.randrange(8)]}, "minItems": body["max_tokens"]}
    kinds = [
        ("/v1/completions", {"prompt": words(40), "ignore_eos": True}),
        ("/v1/completions", {"prompt": rng.choices(range(20, 250), k=rng.randint(1, 300)), "logprobs": 3}),
        ("/v1/completions", {"prompt": words(8), "n": 2, "stop": [words(2)], "frequency_penalty": 0.5}),
        ("/v1/chat/completions", chat | {"logit_bias": {rng.randrange(20, 250): 2}}),
        (
            "/v1/chat/completions",
            chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        ),
        ("/v1/responses", {"instructions": shared, "input": turns, "max_output_tokens": body["max_tokens"]}),
        ("/v1/messages", {"system": shared, "messages": turns}),
    ]
    path, fields = rng.choice(kinds)
    return path, body | fields


async def send(session: aiohttp.ClientSession, rng: random.Random, cancelled: bool) -> None:
    """Send one request. A cancelled one disconnects after a few chunks or, if it is not streamed, at a random time."""
    path, body = random_request(rng, cancelled)
    timeout_seconds = rng.uniform(0.01, 0.3) if cancelled and not body["stream"] else None
    with contextlib.suppress(*[TimeoutError] * bool(timeout_seconds)):
        async with asyncio.timeout(timeout_seconds), session.post(path, json=body) as response:
            if cancelled and body["stream"]:
                for _ in range(rng.randrange(6)):
                    await response.content.readany()
                response.close()
            else:
                await response.read()


async def load(server: MonitoredServer, numbers: range, clients: int) -> None:
    """Send the requests, and wait a limited time for the server to become idle."""
    queue = iter(numbers)

    async def client() -> None:
        for number in queue:
            await send(server.session, random.Random(number), number % _CANCELLED_EVERY == 0)

    await asyncio.gather(*(client() for _ in range(clients)))
    for _ in range(_SETTLING_SECONDS):
        await asyncio.sleep(1)
        if not any((await left_over(server)).values()):
            return


async def left_over(server: MonitoredServer) -> dict[str, int]:
    counts = (await server.get("/status"))["load"]
    return {name: counts[name] for name in ("running", "waiting", "cache_tokens_used")}


async def finish_reasons(server: MonitoredServer) -> Counter[str]:
    async with server.session.get("/metrics") as response:
        found = re.findall(r'tandem_requests_total{finish="(\w+)"} (\S+)', await response.text())
    return Counter({cause: int(float(count)) for cause, count in found})


async def soak(url: str, args: argparse.Namespace) -> list[str]:
    """Run the load, print the memory use, and return the checks that failed."""
    async with monitoring(url) as server:
        await load(server, range(-args.warm_up, 0), args.clients)
        before, ended_before = await server.memory(), await finish_reasons(server)
        for fifth in range(5):
            done = args.requests * (fifth + 1) // 5
            await load(server, range(args.requests * fifth // 5, done), args.clients)
            after = await server.memory()
            print(f"{done:>7,} requests: {after.total() / MIB:.1f} MiB", flush=True)
        left, ended = await left_over(server), await finish_reasons(server) - ended_before
        restarts = (await server.get("/status"))["restarts"]

    rows = {name: (before[name], after[name]) for name in sorted(before)} | {"all": (before.total(), after.total())}
    print(f"\n{'MiB':<28}{'warm':>9}{'at the end':>12}{'growth':>9}")
    for name, (warm, last) in rows.items():
        print(f"{name:<28}{warm / MIB:>9.1f}{last / MIB:>12.1f}{last / warm - 1 if warm else 0:>9.2%}")
    print(f"\nsequences ended: {dict(ended)}\nleft over: {left}")
    failures = {
        f"memory grew by {_MAX_GROWTH:.0%} or more": after.total() >= before.total() * (1 + _MAX_GROWTH),
        "requests or cache pages are left over": any(left.values()),
        "too few sequences were cancelled": ended["cancelled"] < 0.9 * ended.total() / _CANCELLED_EVERY,
        "sequences ended with an error": ended["error"],
        "an actor was restarted, which hides its growth": any(restarts.values()),
    }
    return [failure for failure, found in failures.items() if found]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--warm-up", type=int, default=1000, help="requests to send before measuring")
    parser.add_argument("--clients", type=int, default=24)
    args, flags = parser.parse_known_args()
    with serving(flags) as url:
        failures = asyncio.run(soak(url, args))
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
