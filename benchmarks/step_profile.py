"""Show where a step's time goes on the GPU, kernel by kernel. Other flags are those of `tandem serve`.

python benchmarks/step_profile.py -m model.gguf --steps 1x1 1x8 32x1 1x1@30000 prefill@30000

A step is STREAMSxTOKENS or `prefill`, and after an @ its context. Kernels overlap, so each is charged the time from
the end of the one before to its own end. Under a tensor split, one rank runs alone. With --draft-inline, the drafter's
work follows the target's.
"""

import argparse
import itertools
import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent))

from in_process import NoOpCollectives, plan_from
from ops.small_gpu import SmallGpu

from tandem.kernels.backends import cuda_startup
from tandem.kernels.ops.attention import tiled
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.rank import Rank
from tandem.workers.device.devices import bind_device, kernels_for
from tandem.workers.kv_cache.page_pool import pages_for
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import DraftRequest, NewSequence, PageTableUpdate, Step, TokenSpan

_ROUNDS = 3  # A round each to warm up, to time and to profile.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", default=["1x1"], metavar="STEP")
    parser.add_argument("--grids", action="store_true", help="tell a kernel's launches apart by their grids")
    parser.add_argument("--sms", type=int, help="use so many multiprocessors, a multiple of 8, at a GeForce occupancy")
    parser.add_argument("--untiled", action="store_true", help="use the general attention kernel in decode too")
    parser.add_argument("--repeats", type=int, default=10, help="of a decode step in each round (default: 10)")
    args, flags = parser.parse_known_args()
    if args.untiled:
        tiled.HEAD_SIZES = ()
    if args.sms and args.sms % 8:
        parser.error("--sms must be a multiple of 8, or cuBLAS fails")
    plan = plan_from(flags)
    device = bind_device(plan.devices[plan.shards[plan.leader].device], 1)
    kernels = kernels_for(device, 1)
    collectives = NoOpCollectives(plan)
    if args.sms:
        kernels.launch = small = SmallGpu(device, args.sms)
        setting = cuda_startup._setting  # A server must not find this run's choices later.
        cuda_startup._setting = lambda device: f"{setting(device)} {args.sms}"
        cuda_startup.check_once = lambda *_: None
        collectives.barrier = lambda occasion: occasion == "loaded" and small.take_over()  # Tuning comes next.
        print(f"{small.num_sms} multiprocessors")
    print(f"This rank has {plan.shards[plan.leader].weight_bytes / 1e9:.2f} GB of weights.", flush=True)
    rank = Rank(plan, plan.leader, kernels, collectives)
    for shape in args.steps:
        repeats = 1 if shape.startswith("prefill") else args.repeats
        for name, work in works(plan, rank, shape, _ROUNDS * repeats).items():
            report(f"{shape}, {name}", work, repeats, args.grids)


def works(plan: Plan, rank: Rank, shape: str, calls: int) -> dict[str, Callable[[], object]]:
    """Give the sequences slots and prefill their contexts. Return functions that each run one step per call."""
    found = re.fullmatch(r"(?:prefill|(\d+)x(\d+))(?:@(\d+))?", shape)
    if not found:
        raise SystemExit(f"a step looks like 4x8, 1x1@30000 or prefill@8192, not {shape!r}")
    chunk, prefill, drafter = plan.engine_config.prefill_chunk, not found[1], rank.drafter
    streams, tokens, context = int(found[1] or 1), int(found[2] or chunk), int(found[3] or 256)
    pages = pages_for(context + tokens * (1 + calls))
    if streams > plan.engine_config.parallel or streams * pages > pages_for(plan.ctx_size):
        raise SystemExit(f"{shape} needs a larger -np or -c")
    if not prefill and tokens > 1 + plan.engine_config.draft_max:
        raise SystemExit(f"{shape} needs a drafter of {tokens - 1} tokens; --spec-type ngram will do")

    # Each sequence counts upward, so a counting model routes it as locally as real text.
    firsts = random.choices(range(rank.vocabulary_size // 4), k=streams)

    def run(slot: int, start: int, count: int) -> TokenSpan:
        return TokenSpan(slot, start, [(firsts[slot] + start + i) % rank.vocabulary_size for i in range(count)])

    def launch(step: Step) -> None:
        rank.runner.launch(step)
        if drafter:
            drafter.on_step(step, rank.runner.target_states)

    for slot in range(streams):
        seating = (
            [NewSequence(slot, context, SamplingParams())],
            [PageTableUpdate(slot, 0, [*range(slot * pages, (slot + 1) * pages)])],
        )
        for start in range(0, context, chunk):
            launch(Step(True, [run(slot, start, min(chunk, context - start))], *(() if start else seating)))
    # Each decode step follows one that was accepted whole, which is the most that recurrent layers ever replay.
    starts = itertools.count(context, tokens)

    def next_step() -> Step:
        start = next(starts)
        return Step(prefill, [run(slot, start, tokens) for slot in range(streams)])

    launch(first := next_step())
    result: dict[str, Callable[[], object]] = {"target": lambda: rank.runner.launch(next_step())}
    if drafter and plan.spec_type != "ngram":
        result["drafter following"] = partial(drafter.on_step, first, rank.runner.target_states)
        if not prefill and tokens > 1:
            spans = [TokenSpan(slot, context + 1, [0]) for slot in range(streams)]
            ask = DraftRequest(spans, dict.fromkeys(range(streams), tokens - 1))
            short_head = getattr(drafter, "short_head", None)

            def propose(is_short: bool) -> None:
                if short_head:
                    short_head.whole_drafts_left = int(not is_short)
                drafter.propose(ask)

            result["drafter proposing"] = partial(propose, False)
            if short_head:
                result["drafter proposing with the short head"] = partial(propose, True)
    return result


def report(title: str, work: Callable[[], object], repeats: int, grids: bool) -> None:
    def repeat() -> None:
        for _ in range(repeats):
            work()

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    repeat()
    start.record()
    repeat()
    end.record()
    end.synchronize()
    print(f"\n{title}: {start.elapsed_time(end) / repeats:.3f} ms")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        repeat()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    times, counts = charges([each for each in events if each.get("cat") in ("kernel", "gpu_memcpy")], grids)
    for name, took in times.most_common():
        if took > times.total() / 500:
            each = f"{counts[name] / repeats:7.0f} x {took / counts[name]:8.1f} us"
            print(f"{took / repeats / 1000:9.3f} ms {each}  {name}")
    print(f"{times.total() / repeats / 1000:9.3f} ms in all, under the profiler", flush=True)


def charges(events: list[dict], grids: bool) -> tuple[Counter[str], Counter[str]]:
    """Microseconds and launches, by name."""
    times: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    events.sort(key=lambda each: each["ts"] + each["dur"])
    before = events[0]["ts"]
    for event in events:
        name = event["name"].removeprefix("tandem_").removeprefix("void ").replace("at::native::", "")[:70]
        name += f" {event['args'].get('grid', '')}" if grids else ""
        if event["ts"] - before > 20:  # The device was waiting for the host.
            times["idle"] += event["ts"] - before
            counts["idle"] += 1
            before = event["ts"]
        times[name] += event["ts"] + event["dur"] - before
        counts[name] += 1
        before = event["ts"] + event["dur"]
    return times, counts


if __name__ == "__main__":
    main()
