"""Time a mixture whose experts are in host RAM, beside llama.cpp, on a GPU of which only 16 GiB are free.

python benchmarks/workloads/host_experts.py FOLDER --llama-server llama.cpp/build/bin/llama-server

The model counts upward, with routing as local as real text's, and then with uniform routing. MTP's drafts are always
right, which flatters both engines. One file at a time is written to FOLDER and then deleted.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import exit_on_signals, server
from shaped_gguf import write

from tandem.cluster.cli import bench
from tandem.cluster.config.sizes import parse_bytes
from tandem.kernels.backends.cuda_startup import open_kernels
from tandem.workers.device.host_memory import lazy_zeros, mapped

_START_SECONDS = 1200
_MTP = ["--spec-type", "draft-mtp", "--spec-draft-n-max", "3"]
_SPAWN = multiprocessing.get_context("spawn")


@dataclass
class Row:
    """One server's figures. The hit rate and the missed bytes for each token are those of one stream's decode."""

    name: str
    rates: list[float] = field(default_factory=list)
    hit_rate: float | None = None
    missed_bytes: float = 0
    pool_bytes: int = 0


class CountingClient(bench._Client):
    """Each prompt is a run of ids that begins at random."""

    def _body(self, workload: bench.Workload) -> bytes:
        body = msgspec.json.decode(super()._body(workload))
        return msgspec.json.encode(body | {"prompt": self.ids(workload.prompt_tokens, workload.output_tokens)})

    def ids(self, count: int, following: int) -> list[int]:
        first = self.rng.randrange(256, self.model["meta"]["n_vocab"] - count - following - 16)
        return list(range(first, first + count))

    async def json(self, path: str, body: object = None) -> Any:
        async with self.session.request("POST" if body else "GET", self.url + path, json=body) as response:
            return await response.json()

    async def require_counting(self) -> None:
        ids = self.ids(40, 0)
        body = {"model": self.model["id"], "prompt": ids[:8], "max_tokens": 32, "temperature": 0}
        text = (await self.json("/v1/completions", body))["choices"][0]["text"]
        if text != (expected := (await self.json("/detokenize", {"tokens": ids[8:]}))["content"]):
            raise bench.BenchError(f"the model does not count: it wrote {text!r} for {expected!r}")


def workloads(args: argparse.Namespace) -> list[bench.Workload]:
    return [
        bench.Workload("decode", 128, args.tokens, 1, 1),
        bench.Workload("streams", 128, args.tokens // 4, 8, 1),
        *(bench.Workload("prefill", length, 1, 1, 2) for length in (512, args.prefill_tokens)),
    ]


async def measure(url: str, row: Row, args: argparse.Namespace) -> None:
    async with bench._connected(url, None) as (session, url):
        model = (await bench._get(session, f"{url}/v1/models"))["data"][0]
        client, is_ours = CountingClient(session, url, model, 0, random.Random(0)), row.name.startswith("Tandem")
        await client.require_counting()
        await client.run(bench.Workload("warm-up", 128, args.tokens // 2, 1, 1))
        for workload in workloads(args):
            before = is_ours and workload.name == "decode" and (await client.json("/status"))["experts"]
            runs = [bench.summarise(workload, await client.run(workload)) for _ in range(workload.runs)]
            row.rates.append(max(each.tokens_per_second for each in runs))
            if before:
                after, (shard,) = (await client.json("/status"))["experts"], (await client.json("/plan"))["shards"]
                hits, misses = (after[key] - before[key] for key in ("hits", "misses"))
                row.hit_rate, row.pool_bytes = hits / (hits + misses), shard["pool_bytes"]
                row.missed_bytes = misses * shard["pool_bytes"] / shard["pool_slots"] / workload.output_tokens


def timed(name: str, command: Sequence[str], args: argparse.Namespace) -> Row:
    """Print and return a server's row, which has no rates if the server failed."""
    row = Row(name)
    try:
        with server(list(command), _START_SECONDS) as url:
            asyncio.run(measure(url, row, args))
    except (bench.BenchError, aiohttp.ClientError) as error:
        print(error, file=sys.stderr)
        row.rates = []
    hit_rate = "" if row.hit_rate is None else f"{row.hit_rate:.1%}"
    cells = [f"{rate:,.1f}" for rate in row.rates] or ["failed"] * 4
    print(f"| {' | '.join([name, *cells, hit_rate])} |", flush=True)
    return row


def llama_rows(shared: Sequence[str], pool_bytes: int, args: argparse.Namespace) -> tuple[list[Row], Row]:
    """Time llama.cpp's --fit, and the largest expert cache that runs. Then add MTP to the fastest in decode."""
    base, rows = [args.llama_server, *shared, "-kvu", "-cram", "0", "-fa", "on", *args.llama_args], {}

    def run(*flags: object) -> bool:
        words = tuple(map(str, flags))
        rows[words] = timed(f"llama.cpp {shlex.join(words)}", [*base, *words], args)
        return bool(rows[words].rates)

    def largest_cache(flags: Callable[[int], Sequence[object]], start: int) -> int | None:
        return next((mib for mib in range(start, 0, -1024) if run(*flags(mib))), None)

    def cached(batch: int, share: float, mib: int) -> list[object]:
        return ["-b", batch, "-ub", batch, "-ngl", 99, "-cmoe", "--moe-cache-cpu-share", share, "--moe-cache-mib", mib]

    for batch in (2048, 8192) if args.device == "cuda" else (512,):
        run("-b", batch, "-ub", batch)
        start = (pool_bytes >> 20) + 2048 if args.device == "cuda" else 0
        if mib := largest_cache(lambda mib, batch=batch: cached(batch, 0, mib), start):
            for share in (0.5, 0.95):
                run(*cached(batch, share, mib))
    plain = {flags: row for flags, row in rows.items() if row.rates}
    if not plain:
        sys.exit("llama.cpp failed with every setting.")
    best = max(plain, key=lambda flags: plain[flags].rates[0])
    if "--moe-cache-mib" in best:
        largest_cache(lambda mib: [*_MTP, *best[:-1], mib], int(best[-1]))
    else:
        run(*_MTP, *best)
    return list(plain.values()), list(rows.values())[-1]


def compare(path: Path, routing: str, link: float | None, args: argparse.Namespace) -> None:
    context = max(8 * (128 + args.tokens // 4), args.prefill_tokens, args.tokens + 128) + 1024
    shared = ["-m", str(path), "-np", "8", "-c", str(context), "-t", str(args.threads)]
    ours = [sys.executable, "-P", "-m", "tandem.cluster.cli", "serve", *shared, "--device", f"{args.device}:0"]
    print(
        f"\n| {routing} routing, tokens/s | decode | 8 streams | prefill 512 | prefill {args.prefill_tokens} | hits |"
    )
    print("|---|---|---|---|---|---|")
    resident = timed("Tandem, resident on the whole device", [*ours, "--fit", "off"], args)
    with holding_all_but(args.free) if args.device == "cuda" else contextlib.nullcontext():
        plain = timed("Tandem", [*ours, "--cpu-moe", *args.tandem_args], args)
        drafted = timed("Tandem with MTP", [*ours, "--cpu-moe", *_MTP, *args.tandem_args], args)
        if not (plain.rates and drafted.rates):
            sys.exit("Tandem failed.")
        theirs = llama_rows(shared, plain.pool_bytes, args) if args.llama_server else None
    print(f"\nThe pool has {plain.pool_bytes / 2**30:.2f} GiB, and a token misses {plain.missed_bytes / 1e6:.1f} MB.")
    if link and resident.rates:
        bound = 1 / resident.rates[0] + plain.missed_bytes / link
        print(f"A token takes {1 / plain.rates[0] / bound:.2f} times the resident time plus those bytes over the link.")
    if theirs:
        best = [max(rates) for rates in zip(*(row.rates for row in theirs[0]), strict=True)]
        ratios = [f"{bench.label(w)}: {a / b:.2f}x" for w, a, b in zip(workloads(args), plain.rates, best, strict=True)]
        ratios.append(f"decode with MTP: {drafted.rates[0] / max([best[0], *theirs[1].rates[:1]]):.2f}x")
        print("Tandem over llama.cpp's best setting for each:", *ratios, sep="\n  ")


@contextlib.contextmanager
def holding_all_but(free_bytes: int) -> Iterator[None]:
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=_hold, args=(free_bytes, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        print(f"Another process leaves {ours.recv() / 2**30:.2f} GiB of the GPU free.", file=sys.stderr)
        yield
    finally:
        process.kill()
        process.join()


def _hold(free_bytes: int, pipe: Connection) -> None:
    held = torch.empty(max(torch.cuda.mem_get_info()[0] - free_bytes, 0), dtype=torch.uint8, device="cuda")
    pipe.send(torch.cuda.mem_get_info(held.device)[0])
    pipe.recv()  # This ends when the benchmark does.


def bandwidths() -> dict[str, float]:
    """Return the bytes a second of the copy engine, of the pool's kernel, and of reading RAM on all cores."""
    device, experts, size = torch.device("cuda", 0), 512, 589824
    host = [lazy_zeros(experts, size).fill_(1) for _ in range(3)]
    pool = open_kernels(device).new_expert_pool(experts, 3 * size, 1)
    layer = pool.add([mapped(each, device) for each in host], range(experts), 1)

    def rate(work: Callable[[], object]) -> float:
        times = []
        for _ in range(6):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            work()
        return pool.data.nbytes / min(later - earlier for earlier, later in itertools.pairwise(times))

    pairs = list(zip(pool.data.view(3, experts, size), host, strict=True))
    return {
        "the link, by DMA": rate(lambda: [to.copy_(each, non_blocking=True) for to, each in pairs]),
        "the link, by the pool's kernel": rate(lambda: pool.copy(layer)),
        "RAM": rate(lambda: [each.view(torch.int64).sum() for each in host]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="it needs room for one file: 47 GB with all layers")
    add("--llama-server", metavar="BINARY", help="leave it out to time Tandem alone")
    add("--model", default="qwen35moe-80b-a3b", help="a model of shaped_gguf.py (default: %(default)s)")
    add("--layers", type=int, help="truncate the model")
    add("--free", type=parse_bytes, default="16GiB", help="of the GPU (default: %(default)s)")
    add("--routing", nargs="+", choices=("realistic", "uniform"), default=("realistic", "uniform"))
    add("--tokens", type=int, default=1000, help="of timed decode, after half as many of warm-up (default: 1000)")
    add("--prefill-tokens", type=int, default=8192)
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script out")
    add("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    add("--tandem-args", type=shlex.split, default=[], metavar="FLAGS")
    add("--llama-args", type=shlex.split, default=["-lm", "none"], metavar="FLAGS", help="(default: -lm none)")
    args, link = parser.parse_args(), None
    exit_on_signals()
    if args.device == "cuda":
        with _SPAWN.Pool(1) as worker:  # This process must take none of the GPU.
            rates = worker.apply(bandwidths)
        print("; ".join(f"{name}: {rate / 1e9:.1f} GB/s" for name, rate in rates.items()))
        link = rates["the link, by DMA"]
    args.folder.mkdir(parents=True, exist_ok=True)
    for routing in args.routing:
        path = args.folder / f"{args.model}-{routing}-{os.getpid()}.gguf"
        try:
            write(args.model, path, layers=args.layers, routing=routing)
            compare(path, routing, link, args)
        finally:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
