"""Time a mixture whose experts are in host RAM, beside llama.cpp, in 16 GiB of GPU memory.

python benchmarks/workloads/host_experts.py FOLDER --llama-server llama.cpp/build/bin/llama-server

The model counts upward. Routing is as local as real text's in the lower half of its vocabulary, and uniform in the
upper half. MTP's drafts are always right, which flatters both engines. The file is written to FOLDER, and kept.

llama.cpp's expert cache gets the bytes of Tandem's pool and scratch memory together, so its own buffers are not charged
to it. While Tandem is timed, other processes hold the rest of the GPU. With --layers they do not, and both caches keep
about the share of the experts that they would hold of the whole model.
"""

import argparse
import asyncio
import gc
import itertools
import math
import multiprocessing
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import msgspec
import psutil
import pynvml
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import Job, exit_on_signals, run_together
from shaped_gguf import write

from tandem.cluster.cli import bench
from tandem.cluster.config.sizes import parse_bytes
from tandem.kernels.backends.cuda_startup import open_kernels
from tandem.placement.memory.runtime import CUDA_HOST_BYTES
from tandem.placement.schema.devices import GIB, MIB
from tandem.placement.schema.plan import Plan
from tandem.workers.device.host_memory import lazy_zeros, mapped

_TANDEM = [sys.executable, "-P", "-m", "tandem.cluster.cli"]
_MTP = ["--spec-type", "draft-mtp", "--spec-draft-n-max", "3"]
# llama.cpp pins experts only if it does not map the file, and its checkpoints would cut a prompt into more batches.
_LLAMA = "-ngl 99 -fit off -fa on -kvu -lm none -cram 0 --ctx-checkpoints 0 --backend-sampling"
_DECODE, _UNIFORM = "decode", "uniform routing"
_SETTINGS = ["0", "0.5", "0.95", "mtp:0", "mtp:0.5", "layers"]
_COUNTS = "expert_hits", "expert_misses", "expert_copies"
_MARGIN_BYTES = 256 * MIB  # A server leaves this much of a GPU's free memory.
_GPU_BYTES = 76 * GIB  # An 80 GB GPU has this much beside the resident model's cache and scratch memory.
_held: list[torch.Tensor] = []


@dataclass
class Row:
    """One server and its figures, by the names of `workloads`."""

    name: str
    command: list[str]
    decode_only: bool = False
    rates: dict[str, float] = field(default_factory=dict)
    hit_rates: dict[str, float] = field(default_factory=dict)
    missed_bytes: dict[str, float] = field(default_factory=dict)  # These are for each token.
    prefill_bytes: dict[str, float] = field(default_factory=dict)  # These are for each prompt.
    memory: str = ""
    drafts: str = ""
    slots: int = 0


@dataclass(frozen=True)
class CountingClient(bench._Client):
    """Each prompt is a run of ids that begins at random, in one half of the vocabulary."""

    uniform: bool = False

    def _body(self, workload: bench.Workload) -> bytes:
        body = msgspec.json.decode(super()._body(workload))
        return msgspec.json.encode(body | {"prompt": self.ids(workload.prompt_tokens, workload.output_tokens)})

    def ids(self, count: int, following: int) -> list[int]:
        half = self.model["meta"]["n_vocab"] // 2
        first = half * self.uniform + self.rng.randrange(256, half - count - following - 16)
        return list(range(first, first + count))

    async def json(self, path: str, body: object = None) -> Any:
        async with self.session.request("POST" if body else "GET", self.url + path, json=body) as response:
            return await response.json()

    async def shard_status(self) -> dict[str, Any]:
        return (await self.json("/status"))["actors"][0]

    async def require_counting(self) -> None:
        ids = self.ids(40, 0)
        body = {"model": self.model["id"], "prompt": ids[:8], "max_tokens": 32, "temperature": 0}
        text = (await self.json("/v1/completions", body))["choices"][0]["text"]
        if text != (expected := (await self.json("/detokenize", {"tokens": ids[8:]}))["content"]):
            raise bench.BenchError(f"the model does not count: it wrote {text!r} for {expected!r}")


def workloads(args: argparse.Namespace) -> dict[str, bench.Workload]:
    found = {
        _DECODE: bench.Workload("decode", 128, args.tokens, 1, 1),
        _UNIFORM: bench.Workload("decode", 128, args.tokens // 4, 1, 1),
        f"prefill {args.prefill_tokens}": bench.Workload("prefill", args.prefill_tokens, 1, 1, 2),
    }
    if not args.brief:
        found["prefill 512"] = bench.Workload("prefill", 512, 1, 1, 2)
        found["8 streams"] = bench.Workload("streams", 128, args.tokens // 8, 8, 1)
    return found


async def measure(url: str, row: Row, args: argparse.Namespace) -> None:
    async with bench._connected(url, None) as (session, url):
        model = (await bench._get(session, f"{url}/v1/models"))["data"][0]
        local, uniform = (CountingClient(session, url, model, 0, random.Random(0), each) for each in (False, True))
        await local.require_counting()
        await local.run(bench.Workload("warm-up", 128, args.tokens // 2, 1, 1))
        plan = msgspec.convert(await local.json("/plan"), Plan) if row.name.startswith("Tandem") else None
        shard = plan.shards[0] if plan and plan.host_expert_layers else None
        for name, workload in workloads(args).items():
            if row.decode_only and name != _DECODE:
                continue
            client, before = uniform if name == _UNIFORM else local, shard and await local.shard_status()
            runs = [bench.summarise(workload, await client.run(workload)) for _ in range(workload.runs)]
            row.rates[name] = max(each.tokens_per_second for each in runs)
            if runs[0].draft_n:
                row.drafts = f"{runs[0].draft_n_accepted:,} of {runs[0].draft_n:,} drafted tokens were accepted"
            if shard:
                after, slot_bytes = await local.shard_status(), shard.pool_bytes / shard.pool_slots
                hits, misses, copies = (after[key] - before[key] for key in _COUNTS)
                if workload.name == "prefill":
                    row.prefill_bytes[name] = copies * slot_bytes / workload.runs
                    continue
                row.hit_rates[name], row.slots = hits / (hits + misses), after["expert_slots"]
                row.missed_bytes[name] = misses * slot_bytes / workload.output_tokens
        if plan and shard:
            row.memory = host_memory(plan, (await local.shard_status())["pid"])
            row.memory += f". The pool has {shard.pool_slots:,} slots, and {row.slots:,} in decode"


def host_memory(plan: Plan, pid: int) -> str:
    """Compare a shard's peak with its plan. The libraries that it maps are shared, and are counted apart."""
    config, fields = plan.engine_config, re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    peak, now, files = (1024 * int(dict(fields)[key]) for key in ("VmHWM", "VmRSS", "RssFile"))
    prefixes = config.snapshots * plan.snapshot_bytes + config.host_pages * plan.page_bytes
    planned = plan.shards[0].host_bytes + CUDA_HOST_BYTES + prefixes
    return (
        f"the shard's host memory peaked at {(peak - files) / GIB:.2f} GiB, {(peak - files) / planned:.1%} of the "
        f"planned {planned / GIB:.2f} GiB, and is now {(now - files) / GIB:.2f} GiB. "
        f"It also maps {files / GIB:.2f} GiB of files"
    )


def shared_flags(path: Path, args: argparse.Namespace) -> list[str]:
    context = max(8 * (128 + args.tokens // 8), args.prefill_tokens, args.tokens + 128) + 1024
    return ["-m", str(path), "-np", "1" if args.brief else "8", "-c", str(context), "-t", str(args.threads)]


def whole_model_plan(header: Path, flags: Sequence[str], args: argparse.Namespace) -> Plan:
    placement = ["--gpus", "80GiB", "--device-memory", f"{(args.free - _MARGIN_BYTES) // MIB}MiB"]
    placement += ["--cpu-moe", "--fit-target", "0", "--json"]
    printed = subprocess.check_output([*_TANDEM, "plan", *shared_flags(header, args), *placement, *flags])
    return msgspec.json.decode(printed, type=Plan)


def tandem_rows(path: Path, plans: dict[bool, Plan], args: argparse.Namespace) -> Iterator[Row]:
    """Yield the resident model, and then the pool without and with MTP. `plans` are those of the whole model."""
    for mtp, plan in plans.items():
        flags = [
            *shared_flags(path, args),
            "--device",
            f"{args.device}:0",
            "-ub",
            str(plan.engine_config.prefill_chunk),
        ]
        command = [*_TANDEM, "serve", *flags, *_MTP * mtp, *args.tandem_args]
        if not mtp:
            yield Row("Tandem, resident", [*command, "--fit", "off", "--cache-ram", "0"])
        # Decode caches experts in the scratch memory too, which does not shrink with the layers.
        mib = max(cache_mib(plan, args) - math.ceil(plan.shards[0].scratch_bytes / MIB), 0)
        pool = ["--cpu-moe", "--moe-cache-mib", str(mib)]
        yield Row(f"Tandem{' with MTP' * mtp}", [*command, *pool], mtp)


def llama_rows(path: Path, plans: dict[bool, Plan], args: argparse.Namespace) -> Iterator[Row]:
    """The CPU's share does not apply to prefill, so only the first setting and whole layers are timed on that."""
    for setting in args.llama_settings if args.llama_server else ():
        mtp, share = setting.startswith("mtp:"), setting.removeprefix("mtp:")
        plan, decode_only = plans[mtp], setting not in (args.llama_settings[0], "layers") or mtp
        (shard,), whole = plan.shards, len(plan.host_expert_layers)
        layers, cache = args.layers or whole, cache_mib(plan, args)
        batch = "512" if decode_only else str(args.prefill_tokens)
        command = [args.llama_server, *shared_flags(path, args), *_MTP * mtp, "-b", batch, "-ub", batch]
        if setting == "layers":  # This is what --fit does.
            on_cpu = max(layers - round(cache * MIB * whole / shard.host_bytes), 0)
            yield Row(f"llama.cpp, -ncmoe {on_cpu}", [*command, "-ncmoe", str(on_cpu), *args.llama_args])
            continue
        # -cmoe would move the MTP block's experts too, which the cache does not serve. A cache needs a GPU.
        command += ["-ncmoe", str(layers), "--moe-cache-mib", str(cache if args.device == "cuda" else 0)]
        command += ["--moe-cache-cpu-share", share, *args.llama_args]
        yield Row(f"llama.cpp{' with MTP' * mtp}, cache, CPU share {share}", command, decode_only)


def cache_mib(plan: Plan, args: argparse.Namespace) -> int:
    (shard,), layers = plan.shards, len(plan.host_expert_layers)
    return (shard.pool_bytes + shard.scratch_bytes) * (args.layers or layers) // layers // MIB


def time_row(row: Row, holder: Pool, args: argparse.Namespace, url: str, seconds: float) -> None:
    on_gpu = args.device == "cuda"
    is_held = on_gpu and "--cpu-moe" in row.command and not args.layers
    try:
        if is_held:
            if (used := gpu_bytes(url)) >= args.free:
                raise bench.BenchError(f"the server took {used / GIB:.2f} GiB of the GPU, which is more than --free")
            free = holder.apply(hold_all_but, [args.free - used])
            print(f"Other processes leave {(used + free) / GIB:.2f} GiB of the GPU to {row.name}.", file=sys.stderr)
        asyncio.run(asyncio.wait_for(measure(url, row, args), args.row_timeout))
    finally:
        if is_held:
            holder.apply(release)
        memory = f"{gpu_bytes(url) / GIB:.1f} GiB" if on_gpu else ""
        print(f"| {row.name} | {' | '.join(cells(row, args))} | {memory} | {seconds:.0f} s |", flush=True)


def gpu_bytes(url: str) -> int:
    """Return the GPU memory of all of a server's processes. Its command ends with its port."""
    ours = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid())
    servers = [each for each in ours if (each.info["cmdline"] or [""])[-1] == url.rpartition(":")[2]]
    pids = {process.pid for each in servers for process in (each, *each.children(recursive=True))}
    pynvml.nvmlInit()
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    processes = itertools.chain(*map(pynvml.nvmlDeviceGetComputeRunningProcesses, gpus))
    return sum(each.usedGpuMemory for each in processes if each.pid in pids)


def cells(row: Row, args: argparse.Namespace) -> Iterator[str]:
    for name in workloads(args):
        hits = f" ({row.hit_rates[name]:.1%} hits)" if name in row.hit_rates else ""
        yield f"{row.rates[name]:,.1f}{hits}" if name in row.rates else ""


def conclusions(rows: Sequence[Row], link: float | None) -> Iterator[str]:
    def best(engine: str, name: str, mtp: bool = False) -> float:
        found = (row for row in rows if row.name.startswith(engine) and ("MTP" in row.name) == mtp)
        return max((row.rates.get(name, 0) for row in found if "resident" not in row.name), default=0)

    resident, plain = rows[:2]
    yield from (f"{row.name}: {each}." for row in rows for each in (row.memory, row.drafts) if each)
    for name in (each for each in (_DECODE, _UNIFORM) if link and each in plain.missed_bytes.keys() & resident.rates):
        bound = 1 / resident.rates[name] + plain.missed_bytes[name] / link
        yield (
            f"{name}: a token misses {plain.missed_bytes[name] / 1e6:.1f} MB, and takes "
            f"{1 / plain.rates[name] / bound:.2f} times the resident time plus those bytes over the link."
        )
    yield from (f"{name}: a prompt copies {count / 1e9:.1f} GB." for name, count in plain.prefill_bytes.items())
    for row in (each for each in rows if "MTP" in each.name and each.missed_bytes):
        yield f"decode with MTP: a token misses {row.missed_bytes[_DECODE] / 1e6:.1f} MB."
    for name, rate in plain.rates.items():
        if theirs := best("llama.cpp", name):
            yield f"{name}: {rate / theirs:.2f} times llama.cpp's best."
    for mtp in (False, True):
        if (ours := best("Tandem", _DECODE, True)) and (theirs := best("llama.cpp", _DECODE, mtp)):
            yield f"decode with MTP: {ours / theirs:.2f} times llama.cpp's best {'with' if mtp else 'without'} MTP."


def hold_all_but(free_bytes: int) -> int:
    """Take the rest of the GPU's memory, and return what is left."""
    _held.append(torch.empty(max(torch.cuda.mem_get_info()[0] - free_bytes, 0), dtype=torch.uint8, device="cuda"))
    return torch.cuda.mem_get_info()[0]


def release() -> None:
    _held.clear()
    gc.collect()
    torch.cuda.empty_cache()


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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="it needs room for the file: 46 GB by default")
    add("--llama-server", metavar="BINARY", help="leave it out to time Tandem alone")
    add("--model", default="qwen35moe-80b-a3b", help="a model of shaped_gguf.py (default: %(default)s)")
    add("--layers", type=int, help="truncate the model")
    add("--free", type=parse_bytes, default="16GiB", help="of the GPU, for the whole model (default: %(default)s)")
    add("--together", type=int, default=1, metavar="N", help="start N sets of experts in RAM at a time")
    add(
        "--llama-settings",
        nargs="+",
        default=_SETTINGS,
        metavar="SETTING",
        help=f"its cache's CPU share, without or with MTP, or whole layers on the CPU (default: {' '.join(_SETTINGS)})",
    )
    add("--brief", action="store_true", help="give the servers one slot, and leave out 8 streams and the short prefill")
    add("--tokens", type=int, default=1000, help="of timed decode, after half as many of warm-up (default: 1000)")
    add("--prefill-tokens", type=int, default=8192)
    add("--start-timeout", type=float, default=1200, metavar="SECONDS", help="for each server (default: 1200)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script out")
    add("--row-timeout", type=float, default=300, metavar="SECONDS", help="for timing each server (default: 300)")
    # llama.cpp's threads wait for each other in every layer, so it crawls if the client takes a core from one.
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=int, default=max(min(cores - 2, 16), 1), help="(default: all cores but two, up to 16)")
    add("--tandem-args", type=shlex.split, default=[], metavar="FLAGS")
    add("--llama-args", type=shlex.split, default=_LLAMA, metavar="FLAGS", help="(default: %(default)s)")
    return parser.parse_args()


def main() -> int:
    args, link = parse_arguments(), None
    exit_on_signals()
    args.folder.mkdir(parents=True, exist_ok=True)
    path = args.folder / f"{args.model}-counting{f'-{args.layers}' if args.layers else ''}.gguf"
    with multiprocessing.get_context("spawn").Pool(1) as holder:  # This process must take none of the GPU.
        with tempfile.TemporaryDirectory(dir=args.folder) as folder, ThreadPoolExecutor() as pool:
            write(args.model, header := Path(folder, "header.gguf"), header_only=True)
            planning = {mtp: pool.submit(whole_model_plan, header, _MTP * mtp, args) for mtp in (False, True)}
            if not path.exists():
                write(args.model, path, layers=args.layers, routing="both")
            if args.device == "cuda":
                rates = holder.apply(bandwidths)
                holder.apply(release)
                print("; ".join(f"{name}: {rate / 1e9:.1f} GB/s" for name, rate in rates.items()))
                link = rates["the link, by DMA"]
            plans = {mtp: plan.result() for mtp, plan in planning.items()}
        print(f"\n| Tokens a second | {' | '.join(workloads(args))} | GPU memory | Started in |")
        print("|---" * (len(workloads(args)) + 3) + "|", flush=True)
        rows = [*tandem_rows(path, plans, args), *llama_rows(path, plans, args)]
        jobs = [Job(row.name, row.command, partial(time_row, row, holder, args)) for row in rows]
        # The first job pins no experts, but takes most of the GPU.
        beside = args.together if args.layers else min(args.together, (_GPU_BYTES - path.stat().st_size) // args.free)
        edges = [0, *range(1 + beside, len(jobs), args.together), len(jobs)]
        try:
            passed = [run_together(jobs[slice(*each)], args.start_timeout) for each in itertools.pairwise(edges)]
        finally:
            print("", *conclusions(rows, link), sep="\n", flush=True)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
