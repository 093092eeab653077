"""Time the adaptive draft length over HTTP, against every fixed length, and against a server with no drafter.

python benchmarks/pacing_grid.py -m gemma.gguf -md eagle3.gguf

Acceptance is synthetic, and every length gets the same random numbers. Each request sets its own length and acceptance,
so one server runs the whole grid. Longer fixed lengths are skipped once a shorter one shows that they cannot win.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shlex
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

sys.path.insert(0, str(Path(__file__).parent))

from compare import exit_on_signals, server

from tandem.cluster.cli import bench

_SHORT_PROMPT, _OUTPUT_ALONE, _OUTPUT_TOGETHER = 64, 1000, 224


class Speed(NamedTuple):
    """The rates of one run in tokens per second, and its draft token counts."""

    prefill: float
    decode: float  # This covers the time when every stream is decoding.
    total: float  # This covers the time from the requests to the end of the last stream.
    drafted: int
    accepted: int


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, vocabulary: int) -> None:
        self._session, self._url = session, url
        self._ordinary = range(vocabulary // 8, vocabulary * 7 // 8)

    async def run(self, streams: int, prompt: int, output: int, seed: int, **speculative: float) -> Speed:
        """Time one batch of streams. The prompts are new each time, whatever the seed."""
        defaults = {
            "max_tokens": output,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
        }
        options: dict[str, Any] = {f"speculative.{name}": value for name, value in speculative.items()}
        options |= defaults | {"stream_options": {"include_usage": True}}
        bodies = [
            json.dumps(options | {"prompt": random.choices(self._ordinary, k=prompt), "seed": seed * streams + stream})
            for stream in range(streams)
        ]
        began = time.perf_counter()
        reads = await asyncio.gather(*(self._stream(body, began) for body in bodies))
        workload = bench.Workload("streams", prompt, output, streams, 1)
        whole = bench.summarise(workload, [bench.trace(each) for each in reads])
        prefill, decode = prompt / whole.first_token_ms * 1e3, decode_rate([token_times(each) for each in reads])
        return Speed(prefill, decode, whole.tokens_per_second, whole.draft_n, whole.draft_n_accepted)

    async def _stream(self, body: str, began: float) -> bench.Reads:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(f"{self._url}/v1/completions", data=body, headers=headers) as response:
            if response.status != 200:
                raise bench.BenchError(f"{self._url} answered {response.status}: {await response.text():.300}")
            return [(time.perf_counter() - began, data) async for data in response.content.iter_any()]


def token_times(reads: bench.Reads) -> list[float]:
    times, partial = [], b""
    for arrival, data in reads:
        *lines, partial = (partial + data).split(b"\n")
        for chunk in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
            times += [arrival for choice in chunk["choices"] for _ in choice.get("token_ids") or ()]
    return times


def decode_rate(streams: list[list[float]]) -> float:
    """Return the rate while all streams decode. Once one has ended, the rate would depend on the unluckiest stream."""
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    if end <= start:
        raise bench.BenchError("the streams never all decoded at once: raise --output-tokens, or the server's -np")
    return sum(start < each <= end for times in streams for each in times) / (end - start)


def pooled(runs: list[Speed]) -> Speed:
    """Combine runs that have the same number of tokens."""
    prefill, decode, total, drafted, accepted = zip(*runs, strict=True)
    return Speed(*map(statistics.harmonic_mean, (prefill, decode, total)), sum(drafted), sum(accepted))


def mean_length(chance: float, drafted: int) -> float:
    return sum(chance**accepted for accepted in range(drafted + 1))


async def never_right(drafting: Client, plain: Client, args: argparse.Namespace) -> None:
    """Compare a server whose drafter is never right with a server that has no drafter.

    In the first run, the server has no estimates of acceptance or cost yet. The last run requests no drafts, so it
    shows the cost of just collecting and sending the hidden states.
    """
    for client in (plain, drafting):
        await client.run(1, min(args.long_prompt, 4096), 32, 0, n_max=0)
    shape, without = (1, args.long_prompt, args.long_output), None
    for run in range(args.runs + 1):
        name, fields = ("never right", {"synth_len": 1}) if run < args.runs else ("never asked", {"n_max": 0})
        without = without if without and run == args.runs else await plain.run(*shape, run)
        with_drafter = await drafting.run(*shape, run, **fields)
        print(
            f"{name}, {args.long_prompt:,} in, {args.long_output:,} out: "
            f"prefill {share(with_drafter.prefill, without.prefill)}, "
            f"decode {share(with_drafter.decode, without.decode)}; "
            f"{with_drafter.drafted} drafted",
            flush=True,
        )


async def grid(client: Client, streams: int, longest: int, args: argparse.Namespace) -> None:
    """Time the adaptive and the fixed lengths. A short adaptive round comes first, to warm up the estimates."""
    output = args.output_tokens or (_OUTPUT_ALONE if streams == 1 else _OUTPUT_TOGETHER)

    async def run(chance: float, seed: int, tokens: int = output, **bounds: int) -> Speed:
        return await client.run(streams, _SHORT_PROMPT, tokens, seed, synth_len=mean_length(chance, longest), **bounds)

    async def rounds(chance: float, **bounds: int) -> Speed:
        seeds = range(1, 1 + (args.rounds if streams == 1 else 1))
        return pooled([await run(chance, seed, **bounds) for seed in seeds])

    await run(0.6, 0, max(output // 3, min(output, 64)))
    undrafted = await rounds(0, n_max=0)
    for chance in args.chances:
        adaptive, fixed = await rounds(chance), {0: undrafted}
        for length in range(1, longest + 1):
            last = fixed[length] = await rounds(chance, n_min=length, n_max=length)
            # A step with a longer draft is no faster, so this bounds the rate of all longer drafts.
            ceiling = last.decode * mean_length(chance, longest) / mean_length(chance, length)
            if ceiling < 0.97 * max(each.decode for each in fixed.values()):
                break
        best, best_total = max(each.decode for each in fixed.values()), max(each.total for each in fixed.values())
        print(
            f"{streams} at once, chance {chance}: adaptive {share(adaptive.decode, best)}; "
            f"start to end {adaptive.total / best_total:.1%}; {adaptive.accepted:,} of {adaptive.drafted:,} accepted; "
            f"fixed {', '.join(f'{length}: {each.decode:,.1f}' for length, each in fixed.items())}",
            flush=True,
        )


def share(rate: float, whole: float) -> str:
    return f"{rate:,.1f} of {whole:,.1f} tokens/s ({rate / whole:.1%})"


async def measure(url: str, plain_url: str | None, args: argparse.Namespace) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(sock_read=1800)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        async with session.get(f"{url}/v1/models") as models, session.get(f"{url}/plan") as plan:
            vocabulary = (await models.json())["data"][0]["meta"]["n_vocab"]
            longest = (await plan.json())["limits"]["draft_max"]
        client = Client(session, url, vocabulary)
        if plain_url:
            await never_right(client, Client(session, plain_url, vocabulary), args)
        for streams in args.streams:
            await grid(client, streams, longest, args)


def start_servers(args: argparse.Namespace, stack: contextlib.ExitStack) -> list[str]:
    """Start a server with the drafter, and one without if needed. They start in turn, so that they tune alike."""
    parallel = max(args.streams, default=1)
    each = _SHORT_PROMPT + (args.output_tokens or _OUTPUT_ALONE) + 128
    context = max(args.long_prompt + args.long_output, parallel * each)
    plain = [sys.executable, "-P", "-m", "tandem.cluster.cli", "serve", "-m", args.model, "-np", str(parallel)]
    plain += ["-c", str(context + 256), *args.tandem_args]
    drafting = [*plain, *(["-md", args.model_draft] if args.model_draft else []), *args.draft_args]
    commands = [[*drafting, "--spec-synth-len", "1"], *([plain] if args.runs else [])]
    return [stack.enter_context(server(command, 600)) for command in commands]


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-m", "--model", help="start the servers on this file")
    source.add_argument("--url", help="or use this one, which was started with a drafter and --spec-synth-len")
    add("--plain-url", help="and this one, without a drafter")
    add("-md", "--model-draft")
    add("--tandem-args", type=shlex.split, default=[], metavar="FLAGS", help="for both servers")
    add("--draft-args", type=shlex.split, default=[], metavar="FLAGS", help='as in --draft-args="--spec-draft-n-max 4"')
    add("--streams", type=int, nargs="*", default=[1, 32])
    add("--chances", type=float, nargs="+", default=[0.9, 0.6, 0.2], help="acceptance rates per draft token")
    add("--output-tokens", type=int, help=f"in the grid (default: {_OUTPUT_ALONE} alone, else {_OUTPUT_TOGETHER})")
    add("--rounds", type=int, default=4, help="seeds for one stream; a single round varies by about 3%%")
    add("--runs", type=int, default=2, help="runs with a drafter that is never right")
    add("--long-prompt", type=int, default=30000, help="the prompt length in those runs")
    add("--long-output", type=int, default=1000)
    args = parser.parse_args(words)
    if min(args.long_prompt, args.long_output, *args.streams, args.rounds, args.runs + 1) < 1:
        parser.error("--runs must be at least 0, and the other counts at least 1")
    if not all(0 <= chance <= 1 for chance in args.chances):
        parser.error("--chances must lie from 0 to 1")
    return args


def main() -> None:
    args = parse_arguments()
    exit_on_signals()
    try:
        with contextlib.ExitStack() as stack:
            url, plain_url, *_ = [args.url, args.plain_url] if args.url else [*start_servers(args, stack), None]
            asyncio.run(measure(url.rstrip("/"), plain_url if args.runs else None, args))
    except (bench.BenchError, aiohttp.ClientError) as error:
        sys.exit(f"pacing_grid: {error}")


if __name__ == "__main__":
    main()
