"""Swap two models in and out of a server that has room for one, time the swaps and wakes, and check for leaks.

python benchmarks/workloads/swaps.py a.gguf b.gguf --swaps 20 --device-memory 40GiB [other flags of `tandem serve`]
"""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pynvml

sys.path.insert(0, str(Path(__file__).parents[1]))

from monitored_server import MIB, MonitoredServer, monitoring, serving

_MODELS = ("a", "b")
_MAX_GROWTH = 0.02
_MAX_GPU_BYTES = 16 * MIB  # The driver's own use varies by a few MiB.


async def ask(server: MonitoredServer, model: str, tokens: int) -> tuple[float, str]:
    body = {"model": model, "prompt": [5, 6, 7], "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    async with server.session.post("/v1/completions", json=body) as response:
        answer = await response.json()
    assert (answer["model"], answer["usage"]["completion_tokens"]) == (model, tokens), answer
    return time.perf_counter() - start, answer["choices"][0]["text"]


async def models(server: MonitoredServer) -> dict[str, dict]:
    return {each["id"]: each for each in (await server.get("/status"))["models"]}


async def loads(server: MonitoredServer) -> int:
    return sum(each["loads"] for each in (await models(server)).values())


async def alternate(server: MonitoredServer, swaps: int, deadline: float, answers: dict[str, list[str]]) -> int:
    """Run a client for each model until the server has made this many more loads, and return how many it made."""
    before = await loads(server)

    async def client(model: str) -> None:
        while await loads(server) - before < swaps - 1 and time.monotonic() < deadline:
            answers[model].append((await ask(server, model, 16))[1])
            if all(each["status"]["value"] == "loaded" for each in (await models(server)).values()):
                sys.exit("both models fit, so nothing is swapped: lower --device-memory, or give --models-max 1")

    await asyncio.gather(*map(client, _MODELS))
    return await loads(server) - before


async def asleep(server: MonitoredServer) -> Counter[str]:
    """Wait until the server sleeps, and return what it holds."""
    while any(each["status"]["value"] not in ("sleeping", "unloaded") for each in (await models(server)).values()):
        await asyncio.sleep(0.5)
    held: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command, sizes = " ".join(process.cmdline()), process.memory_info()
            if command.startswith("ray::IDLE"):  # Ray starts and ends these as it likes.
                continue
            kind = re.search(r"ray::(\w+)|(raylet|gcs_server|\w*monitor|agent)\b|$", command)
            held[f"MiB, {kind[1] or kind[2] or 'launcher'}"] += (size := (sizes.rss - sizes.shared) / MIB)
            held.update({"MiB in all": size, "processes": 1})
            if "ServeReplica" in command:
                held.update(
                    {"files open in the replica": process.num_fds(), "threads in the replica": process.num_threads()}
                )
    return held


def gpu_bytes() -> int:
    """Return the memory in use on all GPUs, by any program."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)
    return 0


async def time_loads(server: MonitoredServer, runs: int, pause: float) -> None:
    """Print the time to the first token of `a`, from sleep and in place of `b`, with the server's own account of it."""
    for kind in ("wake", "swap"):
        for _ in range(runs):
            if kind == "wake":
                await asleep(server)
            else:
                await ask(server, "b", 1)
                await asyncio.sleep(pause)
            seconds, _ = await ask(server, "a", 1)
            parts = (await models(server))["a"]["load_seconds"]
            print(f"{kind}: first token in {seconds:.2f} s ({', '.join(f'{k} {v:.2f}' for k, v in parts.items())})")


async def run(url: str, args: argparse.Namespace, idle_gpu_bytes: int) -> list[str]:
    """Return the checks that failed. A lost request raises."""
    answers: dict[str, list[str]] = {model: [] for model in _MODELS}
    async with monitoring(url) as server:
        await alternate(server, args.warm_up, float("inf"), answers)
        await time_loads(server, args.runs, args.pause)
        before, start, deadline, done = await asleep(server), time.monotonic(), time.monotonic() + args.seconds, 0
        while done < args.swaps and time.monotonic() < deadline:
            done += await alternate(server, max(min(args.swaps - done, 20), 2), deadline, answers)
            held = await asleep(server)
            sizes = f"{held['MiB in all']:.1f} MiB asleep, of which the replica has {held['MiB, ServeReplica']:.1f}"
            print(f"{done} swaps in {time.monotonic() - start:.0f} s: {sizes}", flush=True)
        after, held_gpu_bytes = await asleep(server), gpu_bytes() - idle_gpu_bytes

    print(f"\n{'Asleep':<32}{'warm':>9}{'at the end':>12}")
    for name in sorted(before):
        print(f"{name:<32}{before[name]:>9.1f}{after[name]:>12.1f}")
    print(f"\nGPU memory held: {held_gpu_bytes / MIB:.0f} MiB" if idle_gpu_bytes else "\nThere is no GPU.")
    served = {model: len(texts) for model, texts in answers.items()}
    print(f"Requests served: {served}")
    failures = {
        f"host memory grew by {_MAX_GROWTH:.0%} or more": after["MiB in all"]
        >= before["MiB in all"] * (1 + _MAX_GROWTH),
        "processes are left over": after["processes"] > before["processes"],
        "GPU memory is held in sleep": held_gpu_bytes > _MAX_GPU_BYTES,
        "a model's answer changed": any(len(set(texts)) > 1 for texts in answers.values()),
        "one client starved": min(served.values()) < 0.8 * statistics.mean(served.values()),
    }
    return [failure for failure, found in failures.items() if found]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("models", nargs=2, metavar="MODEL", help="the first is timed; the two may be one file")
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--warm-up", type=int, default=10, help="swaps to make before measuring")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop swapping after this long")
    parser.add_argument("--runs", type=int, default=3, help="wakes and swaps to time")
    parser.add_argument("--pause", type=float, default=8, help="seconds between a load and a timed swap")
    args, flags = parser.parse_known_args()
    idle_gpu_bytes = gpu_bytes()
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.abspath(model) if os.path.exists(model) else model for model in args.models]
        preset = Path(folder, "models.ini")
        preset.write_text("".join(f'[{name}]\nmodel = "{path}"\n' for name, path in zip(_MODELS, paths, strict=True)))
        with serving(["--models-preset", str(preset), "--sleep-idle-seconds", str(args.pause + 4), *flags]) as url:
            failures = asyncio.run(run(url, args, idle_gpu_bytes))
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
