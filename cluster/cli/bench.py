"""Implements `tandem bench`, which times a running server, Tandem or llama.cpp, from the client's side."""

import argparse
import asyncio
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

WORKLOADS = ("decode", "prefill", "streams")

_PREFILL_TOKENS = 4096
_LONG_PROMPT = 30_000
_SILENCE_SECONDS = 1800
# These are Qwen's recommended values. They are sent explicitly, so that every server does the same work.
_SAMPLING = {"top_k": 20, "top_p": 0.95, "min_p": 0}

Reads = list[tuple[float, bytes]]  # Each read has its arrival, in seconds after the request, and its bytes.


class BenchError(Exception):
    """The server's responses cannot be measured."""


@dataclass(frozen=True)
class Workload:
    """A set of identical concurrent requests, and the number of times to run it."""

    name: str
    prompt_tokens: int
    output_tokens: int
    streams: int
    runs: int


@dataclass(frozen=True)
class Trace:
    """The timing of one streamed completion. Chunks that arrived together count as one."""

    arrivals: list[float]
    first_tokens: int  # The first arrival held this many tokens.
    tokens: int
    timings: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """The fastest run of a workload."""

    workload: Workload
    tokens_per_second: float
    first_token_ms: float  # This is the median over the streams.
    p99_gap_ms: float | None
    cache_n: int
    draft_n: int
    draft_n_accepted: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    parser.add_argument("--api-key", help="if the server needs one")
    add_workload_arguments(parser)
    parser.add_argument(
        "--report", action="store_true", help="print a Markdown page to post: devices, routes, plan and figures"
    )


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="the workloads to run (default: all)")
    add("--prompt-tokens", type=_count, default=128, metavar="N", help="for decode and streams (default: 128)")
    add("--output-tokens", type=_count, default=256, metavar="N", help="for decode and streams (default: 256)")
    add("--prefill-tokens", type=_count, metavar="N", help="for prefill (default: 4096, or what the context holds)")
    add("--streams", type=_count, default=16, metavar="N", help="requests at once, for streams (default: 16)")
    add("--runs", type=_count, metavar="N", help="keep the best of N (default: 3; 2 for streams; 1 for huge prompts)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0)")
    add("--seed", type=int, help="of the random prompts (default: new ones each time)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    try:
        if args.report and args.json:
            raise BenchError("--report prints Markdown and --json prints JSON: drop one of them")
        results = asyncio.run(measure(args.url, args, args.api_key))
        if args.report:
            print(asyncio.run(_report(args, results)))
            return 0
    except BenchError as error:
        print(f"tandem bench: {error}", file=sys.stderr)
        return 1
    print(msgspec.json.format(msgspec.json.encode(results)).decode() if args.json else table(results))
    return 0


def workloads(args: argparse.Namespace, context: int | None = None) -> list[Workload]:
    prefill = args.prefill_tokens or (min(_PREFILL_TOKENS, context - 2) if context else _PREFILL_TOKENS)
    shapes = {
        "decode": (args.prompt_tokens, args.output_tokens, 1),
        "prefill": (prefill, 1, 1),
        "streams": (args.prompt_tokens, args.output_tokens, args.streams),
    }
    return [
        Workload(name, prompt, output, streams, args.runs or (1 if prompt >= _LONG_PROMPT else 2 if streams > 1 else 3))
        for name, (prompt, output, streams) in shapes.items()
        if name in args.only
    ]


async def measure(url: str, args: argparse.Namespace, api_key: str | None = None) -> list[Result]:
    """Warm the server up, run the workloads that `args` selects, and return the best run of each."""
    async with _connected(url, api_key) as (session, url):
        model = (await _get(session, f"{url}/v1/models"))["data"][0]
        client = _Client(session, url, model, args.temperature, random.Random(args.seed))
        await client.run(Workload("warm-up", 8, 4, 1, 1))
        results = []
        for workload in workloads(args, model.get("max_model_len") or model.get("meta", {}).get("n_ctx")):
            runs = [summarise(workload, await client.run(workload)) for _ in range(workload.runs)]
            results.append(max(runs, key=lambda result: result.tokens_per_second))
        return results


async def _report(args: argparse.Namespace, results: list[Result]) -> str:
    from tandem.cluster.cli.bench_report import ServerInfo, report  # It imports torch, which is slow.

    async with _connected(args.url, args.api_key) as (session, url):
        async with session.get(f"{url}/plan") as response:
            if response.status == 404:
                return report(table(results), args.temperature, None)
        plan, status, api = [await _get(session, f"{url}/{path}") for path in ("plan", "status", "openapi.json")]
        return report(table(results), args.temperature, ServerInfo(plan, status, api["info"]["version"]))


async def _get(session: aiohttp.ClientSession, url: str) -> Any:
    async with session.get(url) as response:
        await _check(response)
        return await response.json()


@asynccontextmanager
async def _connected(url: str, api_key: str | None) -> AsyncIterator[tuple[aiohttp.ClientSession, str]]:
    """Yield a session and the server's root URL. A failure to get or read an answer becomes a `BenchError`."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
    ) as session:
        try:
            yield session, url
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"no usable answer from {url}: {error or type(error).__name__}") from None
        except (LookupError, msgspec.DecodeError) as error:
            raise BenchError(f"{url} does not answer as an OpenAI-style server does: {error!r}") from None


def trace(reads: Reads) -> Trace:
    """Parse a stream's reads. Tokens are counted from ids or llama.cpp's timings, because a token may have no text."""
    counts: dict[float, int] = {}  # This maps each arrival to the number of tokens so far.
    last: dict[str, Any] = {}
    tokens, partial = 0, b""
    for arrival, data in reads:
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = msgspec.json.decode(line[5:])
            if "error" in chunk:
                raise BenchError(f"the server failed in mid-stream: {chunk['error']}")
            last |= {key: value for key, value in chunk.items() if value}
            for choice in chunk.get("choices", ()):
                if choice.get("token_ids") is not None:
                    tokens += len(choice["token_ids"])
                else:
                    tokens = chunk.get("timings", {}).get("predicted_n", tokens + 1)
                if tokens:
                    counts[arrival] = tokens
    if not counts or "usage" not in last:
        raise BenchError("the stream ended without tokens or without usage")
    return Trace(list(counts), counts[min(counts)], last["usage"]["completion_tokens"], last.get("timings", {}))


def summarise(workload: Workload, traces: list[Trace]) -> Result:
    for each in traces:
        if each.tokens != workload.output_tokens:
            raise BenchError(
                f"asked for {workload.output_tokens} tokens after {workload.prompt_tokens} and got {each.tokens}: "
                "the server's context may be too short"
            )
    one = traces[0]
    if workload.name == "decode":
        if len(one.arrivals) < 2:
            raise BenchError("the whole reply came at once, which gives no decode rate: raise --output-tokens")
        rate = (one.tokens - one.first_tokens) / (one.arrivals[-1] - one.arrivals[0])
    elif workload.name == "prefill":
        rate = workload.prompt_tokens / one.arrivals[0]
    else:
        rate = sum(each.tokens for each in traces) / max(each.arrivals[-1] for each in traces)
    gaps = sorted(later - earlier for each in traces for earlier, later in itertools.pairwise(each.arrivals))
    return Result(
        workload,
        rate,
        statistics.median(each.arrivals[0] for each in traces) * 1e3,
        gaps[math.ceil(0.99 * len(gaps)) - 1] * 1e3 if gaps and workload.output_tokens > 1 else None,
        *(sum(each.timings.get(key, 0) for each in traces) for key in ("cache_n", "draft_n", "draft_n_accepted")),
    )


def table(results: Iterable[Result]) -> str:
    lines = [f"{'work':<34}{'tokens/s':>10}{'first token':>14}{'p99 gap':>12}"]
    for result in results:
        gap = "" if result.p99_gap_ms is None else f"{result.p99_gap_ms:,.1f} ms"
        line = f"{label(result.workload):<34}{result.tokens_per_second:>10,.1f}{result.first_token_ms:>11,.1f} ms"
        line += f"{gap:>12}"
        if result.draft_n:
            line += f"  {result.draft_n_accepted:,} of {result.draft_n:,} drafted tokens accepted"
        if result.cache_n:
            line += f"  {result.cache_n:,} prompt tokens came from a cache"
        lines.append(line.rstrip())
    return "\n".join(lines)


def label(workload: Workload) -> str:
    if workload.name == "prefill":
        return f"prefill, {workload.prompt_tokens:,} in"
    name = f"{workload.streams} streams" if workload.name == "streams" else workload.name
    return f"{name}, {workload.prompt_tokens:,} in, {workload.output_tokens:,} out"


@dataclass(frozen=True)
class _Client:
    """Sends completion requests with random prompts."""

    session: aiohttp.ClientSession
    url: str
    model: dict[str, Any]
    temperature: float
    rng: random.Random

    async def run(self, workload: Workload) -> list[Trace]:
        """Run a workload once. Responses are parsed afterwards, so that parsing is not timed."""
        bodies = [self._body(workload) for _ in range(workload.streams)]
        began = time.perf_counter()
        return list(map(trace, await asyncio.gather(*(self._stream(body, began) for body in bodies))))

    def _body(self, workload: Workload) -> bytes:
        size = self.model.get("meta", {}).get("n_vocab", 32_000)
        ordinary = range(size // 8, size * 7 // 8)  # Special tokens sit at either end of a vocabulary.
        body = {
            "model": self.model["id"],
            "prompt": self.rng.choices(ordinary, k=workload.prompt_tokens),
            "max_tokens": workload.output_tokens,
            "temperature": self.temperature,
            "ignore_eos": True,
            "cache_prompt": False,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.temperature:
            body |= _SAMPLING
        if workload.name == "decode":  # Only this rate depends on how many tokens the first chunk held.
            body |= {"return_token_ids": True, "timings_per_token": True}
        return msgspec.json.encode(body)

    async def _stream(self, body: bytes, began: float) -> Reads:
        async with self.session.post(f"{self.url}/v1/completions", data=body) as response:
            await _check(response)
            return [(time.perf_counter() - began, data) async for data in response.content.iter_any()]


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = await response.read()
        try:
            reason = msgspec.json.decode(body)["error"]["message"]
        except (msgspec.DecodeError, LookupError, TypeError):
            reason = body[:200].decode(errors="replace")
        raise BenchError(f"{response.url} answered {response.status}: {reason}")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
