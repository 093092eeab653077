"""Time the engine with no Ray and no HTTP, on the workloads of `tandem bench`."""

import argparse
import random
import time

from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanOptions
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.models.registry import describe
from tandem.workers.protocol.messages import Request
from tandem.workers.runner.footprint import footprint
from tandem.workers.sources.opening import open_checkpoint


def one_device_plan(model: str, device: str, parallel: int, ctx_size: int) -> Plan:
    on_gpu = device.startswith("cuda")
    config = EngineConfig(parallel=parallel, prefill_chunk=2048 if on_gpu else 256)
    needs = footprint(describe(open_checkpoint(model)), "cuda" if on_gpu else "cpu", config)
    return make_plan(needs, None, [DeviceBudget(device, 1 << 40)], PlanOptions(engine_config=config, ctx_size=ctx_size))


def run(engine: StandaloneEngine, streams: int, prompt: int, output: int) -> tuple[float, float]:
    """Return the seconds to the first token and to the last."""
    prompts = [[random.randrange(256, 512) for _ in range(prompt)] for _ in range(streams)]
    requests = [Request(id=0, prompt=each, max_tokens=output) for each in prompts]
    start = time.perf_counter()
    times = [time.perf_counter() - start for _ in engine.stream(requests)]
    return times[0], times[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=int, default=256, help="tokens to generate after a prompt of 128")
    parser.add_argument("--prefill", type=int, default=4096, help="0 leaves that workload out")
    parser.add_argument("--streams", type=int, default=16, help="0 leaves that workload out")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    ctx_size = max(args.prefill, max(args.streams, 1) * (256 + args.output)) + 64
    runs = range(args.runs)
    with StandaloneEngine(
        one_device_plan(args.model, args.device, max(args.streams, 1), ctx_size), args.threads
    ) as engine:
        decode = min(last - first for first, last in (run(engine, 1, 128, args.output) for _ in runs))
        print(f"decode: {(args.output - 1) / decode:.1f} tokens/s")
        if args.prefill:
            prefill = min(run(engine, 1, args.prefill, 1)[0] for _ in runs)
            print(f"prefill, {args.prefill} tokens: {args.prefill / prefill:.0f} tokens/s")
        if args.streams:
            total = min(run(engine, args.streams, 128, args.output)[1] for _ in runs)
            print(f"{args.streams} streams, total: {args.streams * args.output / total:.0f} tokens/s")


if __name__ == "__main__":
    main()
