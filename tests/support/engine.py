"""Real engine processes, without Ray."""

from dataclasses import dataclass, field

from tandem.placement.devices import Offer
from tandem.placement.plan import Limits
from tandem.placement.planner import Wishes, make_plan
from tandem.workers.bare import BareEngine
from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.drafters.catalogue import describe_drafter, footprints
from tandem.workers.messages import Generate, Sampling
from tandem.workers.models.registry import describe


def plan_for(
    model, draft=None, *, devices=1, kind="cpu", memory=8 << 30, ngram=False, mtp=False, limits=None, **wishes
):
    """On `cuda`, every rank shares the first card."""
    target, window = describe(open_checkpoint(model)), (limits or {}).get("draft_window")
    drafter = describe_drafter(target, draft, "draft-mtp" if mtp else None, window)
    spec_type = drafter.spec_type if drafter else "ngram" if ngram else "none"
    usual = dict(
        parallel=4, prefill_chunk=128, draft_max=4 * (spec_type != "none"), taps=drafter.taps if drafter else ()
    )
    limits = Limits(**usual | dict(cache_type="f32" if kind == "cpu" else "f16") | (limits or {}))
    offers = [Offer(f"cpu:{i}" if kind == "cpu" else "cuda:0", memory) for i in range(devices)]
    wishes = dict(ctx_size=1024, split_mode="tensor" if devices > 1 else "none") | wishes
    return make_plan(
        *footprints(target, drafter, kind, limits), offers, Wishes(limits=limits, spec_type=spec_type, **wishes)
    )


def start_engine(model, draft=None, **options):
    """A context manager with `.plan` and `.rendezvous`."""
    return BareEngine(plan_for(model, draft, **options))


def request(prompt, max_tokens=16, *, logprobs=None, stop_tokens=(), **sampling):
    return Generate(
        id=0,
        prompt=list(prompt),
        max_tokens=max_tokens,
        stop_tokens=frozenset(stop_tokens),
        sampling=Sampling(**sampling),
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
    """All of a sequence's tokens; each draft's anchor position and length; and the drafts."""
    tokens, asks, drafts = list(prompt), [], []
    for step in steps:
        if step.draft:
            asks.append((len(tokens) - 1, step.drafted))
            drafts.append(step.draft)
        tokens += step.tokens
    return tokens, asks, drafts
