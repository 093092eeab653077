"""Helpers that plan and start real engine processes without Ray, and collect their outputs."""

from dataclasses import dataclass, field

from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanOptions
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.draft_models.footprint import footprints
from tandem.workers.draft_models.registry import describe_drafter
from tandem.workers.engine.scheduler import Scheduler
from tandem.workers.kv_cache.manager import KVCacheManager
from tandem.workers.models.registry import describe
from tandem.workers.protocol.messages import Request, SamplingParams
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.speculative.speculator import Speculator


def plan_for(
    model, draft=None, *, devices=1, kind="cpu", memory=8 << 30, ngram=False, mtp=False, limits=None, **options
):
    """Make a plan. `limits` overrides fields of its EngineConfig. On `cuda`, all ranks share the first GPU."""
    target, window = describe(open_checkpoint(model)), (limits or {}).get("draft_window")
    drafter = describe_drafter(target, draft, "draft-mtp" if mtp else None, window)
    spec_type = drafter.spec_type if drafter else "ngram" if ngram else "none"
    defaults = dict(
        parallel=4,
        prefill_chunk=128,
        draft_max=4 * (spec_type != "none"),
        aux_layers=drafter.aux_layers if drafter else (),
    )
    limits = EngineConfig(**defaults | dict(cache_type="f32" if kind == "cpu" else "f16") | (limits or {}))
    budgets = [DeviceBudget(f"cpu:{i}" if kind == "cpu" else "cuda:0", memory) for i in range(devices)]
    options = dict(ctx_size=1024, split_mode="tensor" if devices > 1 else "none") | options
    return make_plan(
        *footprints(target, drafter, kind, limits), budgets, PlanOptions(limits, spec_type=spec_type, **options)
    )


def make_scheduler(config, cache_tokens, drafter=None, policy=None, tiers=1, cuts=False):
    return Scheduler(config, KVCacheManager(config, cache_tokens), Speculator(config, drafter, policy), tiers, cuts)


def start_engine(model, draft=None, **options):
    """Start an engine for `plan_for`'s plan. The result is a context manager."""
    return StandaloneEngine(plan_for(model, draft, **options))


def request(prompt, max_tokens=16, *, logprobs=None, stop_tokens=(), **sampling):
    return Request(
        id=0,
        prompt=list(prompt),
        max_tokens=max_tokens,
        stop_tokens=frozenset(stop_tokens),
        sampling=SamplingParams(**sampling),
        logprobs=logprobs,
    )


@dataclass
class Completion:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached: int = 0
    drafted: int = 0
    accepted: int = 0
    finish: str | None = None
    error: str | None = None

    def add(self, output):
        self.tokens += output.tokens
        self.logprobs += output.logprobs or []
        self.cached += output.cached
        self.drafted += output.drafted
        self.accepted += output.accepted
        self.finish, self.error = output.finish, output.error


def complete(engine, requests):
    completions = [Completion() for _ in requests]
    for index, output in engine.stream(requests):
        completions[index].add(output)
    return completions


def drafts_in(prompt, steps):
    """Return a sequence's tokens, the last accepted position and length of each draft, and the drafts."""
    tokens, extents, drafts = list(prompt), [], []
    for step in steps:
        if step.draft:
            extents.append((len(tokens) - 1, step.drafted))
            drafts.append(step.draft)
        tokens += step.tokens
    return tokens, extents, drafts
