"""Time how long each model takes to load and how fast it decodes one stream, and watch its private host memory.

The weights are first loaded alone, in a fresh process. The engine is then started, with no Ray and no HTTP.
"""

import argparse
import contextlib
import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parent))

from bare_engine import one_device_plan, run

from tandem.placement.schema.plan import Plan
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.device.devices import bind_device, kernels_for
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe
from tandem.workers.runner.startup import open_loader
from tandem.workers.sources.opening import open_checkpoint


def load_weights(plan: Plan, threads: int) -> float:
    """Return the seconds that the weights take to reach the device. Checking the kernels is left out."""
    kernels = kernels_for(bind_device(plan.devices[0], threads), threads)
    target = describe(open_checkpoint(plan.model))
    loader = open_loader(plan, plan.shards[0], [target], kernels)
    kv_cache = KVCache(plan.engine_config, plan.ctx_size, kernels.device)
    start = time.perf_counter()
    Model(target, range(len(target.layers)), loader, Collectives(), kv_cache)
    if kernels.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


@contextlib.contextmanager
def private_memory() -> Iterator[list[int]]:
    """Sample the largest child's resident memory, less its mapped files and shared memory, twenty times a second."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    sizes = child.memory_info()
                    samples.append(sizes.rss - sizes.shared)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def measure(model: str, args: argparse.Namespace) -> str:
    plan = one_device_plan(model, args.device, 1, 256 + args.output)
    size, engine_cells = plan.shards[0].weight_bytes / 1e9, " | "
    with contextlib.ExitStack() as running:
        with private_memory() as samples:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds = fresh.submit(load_weights, plan, args.threads).result()
            start = time.perf_counter()
            engine = running.enter_context(StandaloneEngine(plan, args.threads)) if args.output else None
        started, peak = time.perf_counter() - start, max(samples) / 2**30
        if engine:
            decode = min(last - first for first, last in (run(engine, 1, 128, args.output) for _ in range(args.runs)))
            engine_cells = f"{started:.0f} s | {(args.output - 1) / decode:.1f}"
    return f"| {model} | {size:.2f} GB | {seconds:.1f} s | {size / seconds:.2f} | {peak:.2f} GiB | {engine_cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder or a GGUF")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=int, default=256, help="tokens after a prompt of 128; 0 starts no engine")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print("| Model | Weights | Loaded in | GB a second | Private host memory | Started in | Tokens a second |")
    print("|---" * 7 + "|")
    for model in args.models:
        print(measure(model, args), flush=True)


if __name__ == "__main__":
    main()
