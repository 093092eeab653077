"""Check whether time and memory grow faster than the work, at ten times the prompt length and the stream count.

python benchmarks/tenfold.py -m model.gguf [other flags of `tandem serve`]
"""

import argparse
import asyncio
import math
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from monitored_server import MIB, MonitoredServer, monitoring, serving

from tandem.workers.sources.opening import open_checkpoint

_SPARE_MEMORY = 0.02
_SAMPLING_SECONDS = 1


@dataclass(frozen=True)
class Load:
    streams: int
    prompt: int
    output: int

    @property
    def tokens(self) -> int:
        return self.streams * (self.prompt + self.output)


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def multiplications(model: str, load: Load) -> int:
    """Count a dense model's multiplications: each token uses every layer's weights and attends to earlier tokens."""
    shapes = {name: info.shape for name, info in open_checkpoint(model).tensors.items()}
    weights = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("blk."))
    attended = sum(shape[1] for name, shape in shapes.items() if name.endswith("attn_output.weight"))
    length = load.prompt + load.output
    return load.streams * (
        weights * length + attended * length**2 + math.prod(shapes["token_embd.weight"]) * load.output
    )


async def measure(server: MonitoredServer, load: Load) -> Cost:
    async def stream() -> None:
        body = {"prompt": random.choices(range(20, 250), k=load.prompt), "max_tokens": load.output}
        async with server.session.post("/v1/completions", json=body | {"ignore_eos": True, "stream": True}) as response:
            await response.read()

    async def streams() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(load.streams)))
        return time.perf_counter() - began

    cpu_before, peak, running = server.cpu_seconds(), 0, asyncio.create_task(streams())
    while not running.done():
        await asyncio.wait([running], timeout=_SAMPLING_SECONDS)
        cpu_seconds = server.cpu_seconds() - cpu_before
        peak = max(peak, (await server.memory()).total())
    return Cost(running.result(), cpu_seconds, peak)


async def compare(url: str, pairs: dict[str, tuple[Load, Load]], runs: int) -> list[str]:
    """Time each pair of loads, and return the checks that failed. The machine should be otherwise idle."""
    failures = []
    async with monitoring(url) as server:
        plan = await server.get("/plan")
        token_bytes = sum(device["cache_bytes"] for device in plan["devices"]) / plan["ctx_size"]
        for name, loads in pairs.items():
            print(f"\n{name:<28}{'seconds':>9}{'CPU s':>9}{'peak MiB':>10}")
            costs = []
            for load in loads:
                taken = [await measure(server, load) for _ in range(runs)]
                seconds, cpu_seconds = min(cost.seconds for cost in taken), min(cost.cpu_seconds for cost in taken)
                costs.append(Cost(seconds, cpu_seconds, max(cost.peak_bytes for cost in taken)))
                label = f"{load.streams} x ({load.prompt} in, {load.output} out)"
                print(f"{label:<28}{seconds:>9.2f}{cpu_seconds:>9.2f}{costs[-1].peak_bytes / MIB:>10.0f}", flush=True)
            (baseline, tenfold), (less, more) = costs, (multiplications(plan["model"], load) for load in loads)
            grown, cache = tenfold.peak_bytes - baseline.peak_bytes, (loads[1].tokens - loads[0].tokens) * token_bytes
            print(
                f"work x{more / less:.1f}, time x{tenfold.seconds / baseline.seconds:.1f}, "
                f"CPU time x{tenfold.cpu_seconds / baseline.cpu_seconds:.1f}; "
                f"memory {grown / MIB:+.0f} MiB, for {cache / MIB:.0f} MiB more of cache"
            )
            if grown > cache + _SPARE_MEMORY * baseline.peak_bytes:
                failures.append(f"{name}: memory grew by more than the cache")
            if tenfold.seconds / baseline.seconds > more / less:
                failures.append(f"{name}: time grew faster than the work")
    return failures


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--prompt-tokens", type=int, default=512, help="the baseline length")
    parser.add_argument("--streams", type=int, default=4, help="the baseline count")
    parser.add_argument("--runs", type=int, default=2, help="the fastest run counts")
    args, flags = parser.parse_known_args()
    pairs = {
        "stream count": (Load(args.streams, 32, 32), Load(10 * args.streams, 32, 32)),
        "prompt length": (Load(1, args.prompt_tokens, 1), Load(1, 10 * args.prompt_tokens, 1)),
    }
    context = max(2 * pairs["stream count"][1].tokens, pairs["prompt length"][1].tokens + 64)
    with serving([*flags, "-np", str(10 * args.streams), "-c", str(context)]) as url:
        failures = asyncio.run(compare(url, pairs, args.runs))
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
