"""Chooses among the layouts that the options allow."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tandem.placement.memory.context import ContextRange, context_range
from tandem.placement.memory.runtime import runtime_bytes
from tandem.placement.planner.candidates import Candidate, candidates
from tandem.placement.planner.drafter import DrafterPlacer, HeadSharing, head_sharings
from tandem.placement.planner.fitting import MIN_GAIN, LayoutFit
from tandem.placement.planner.layouts import capped, explicit_shares, target_devices
from tandem.placement.planner.tiers import SLOW_MEMORY, Layout
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused

USEFUL_CTX_SIZE = 4096  # Without --ctx-size, a faster layout is passed over if it holds less than this.


@dataclass(frozen=True)
class Problem:
    """All of the planner's inputs."""

    target: Footprint
    draft: Footprint | None
    budgets: Sequence[DeviceBudget]
    options: PlanOptions


@dataclass(frozen=True)
class Outcome:
    """One candidate layout with its best splits, whether or not the model fits."""

    budgets: list[DeviceBudget]  # They are already capped by --device-memory.
    context: ContextRange
    candidate: Candidate
    sharing: HeadSharing
    fitting: LayoutFit

    @property
    def ctx_size(self) -> int:
        return max(self.context.min_size, min(self.context.max_size, self.fitting.default_ctx_size))

    @property
    def fits(self) -> bool:
        return self.fitting.largest_ctx_size >= self.context.min_size

    @property
    def is_useful(self) -> bool:
        return self.fits and self.ctx_size >= min(USEFUL_CTX_SIZE, self.context.max_size)

    def missing(self) -> dict[int, int]:
        return self.fitting.missing(self.fitting.split_for(self.ctx_size), self.ctx_size)


@dataclass(frozen=True)
class Choice:
    candidates: list[Candidate]
    chosen: Outcome
    too_small: list[Outcome]  # These were passed over for lack of memory.
    runner_up: Outcome | None = None  # It has a different layout.


def search(problem: Problem) -> Outcome:
    """Return the best outcome. Raise `PlanRefused` for options that no amount of memory would meet."""
    return choose(problem, with_runner_up=False).chosen


def choose(problem: Problem, with_runner_up: bool = True) -> Choice:
    """Choose the fastest candidate that holds a useful context or, failing that, the one that holds the most."""
    if not target_devices(problem.budgets):
        raise PlanRefused("There is no device to place the model on.")
    if len({budget.kind for budget in problem.budgets}) > 1:
        names = ", ".join(budget.name for budget in problem.budgets)
        raise PlanRefused(f"The devices must be all GPUs or all CPU workers, not {names}.")
    budgets = capped(problem.budgets, problem.options.device_memory)
    ranked = candidates(problem.target, budgets, problem.options)
    outcomes = _outcomes(problem, budgets, ranked)
    tried = _until_useful(outcomes)
    if not tried:
        raise PlanRefused(
            f"--shared-head mirror needs the drafter on a device of the last tier, and {problem.options.device_draft} "
            "is not one: drop --device-draft, or use --shared-head copy."
        )
    chosen = _best(tried)
    too_small = [each for each in tried if each is not chosen]
    others = (each for each in chain(too_small, outcomes) if each.candidate.layout != chosen.candidate.layout)
    alternatives = _until_useful(others) if with_runner_up and chosen.fits else []
    return Choice(ranked, chosen, too_small, _best(alternatives) if alternatives else None)


def _outcomes(problem: Problem, budgets: list[DeviceBudget], ranked: Sequence[Candidate]) -> Iterator[Outcome]:
    """Yield the best outcome of each candidate. They are computed lazily, since the first is often enough."""
    options = problem.options
    context = context_range(problem.target, problem.draft, budgets[0].kind, options)
    shares = explicit_shares(budgets, options.tensor_split)
    runtime = 0 if options.draft_inline else runtime_bytes(budgets[0].kind)
    sharings: dict[str, list[HeadSharing]] = {}

    def each_sharing(candidate: Candidate, near: list[int], spread: bool) -> Iterator[Outcome]:
        layout = candidate.layout
        for sharing in sharings[candidate.dense_weights]:
            drafter = None
            if sharing.draft:
                hosts = _draft_hosts(budgets, layout, options, mirrored=sharing.name == "mirror")
                if not (hosts := [host for host in hosts if host in near]):
                    continue
                drafter = DrafterPlacer(sharing.draft, budgets, hosts, runtime, spread)
            fitting = LayoutFit(sharing.target, drafter, budgets, layout, context, shares)
            yield Outcome(budgets, context, candidate, sharing, fitting)

    for candidate in ranked:
        if (name := candidate.dense_weights) not in sharings:
            sharings[name] = head_sharings(candidate.target, problem.draft, options.shared_head, context.max_positions)
        attempts = (
            _best_sharing(list(each_sharing(candidate, near, spread)))
            for spread in _spreads(problem)
            for near in _draft_neighbourhoods(problem, budgets, candidate.layout)
        )
        if tried := _until_useful(filter(None, attempts)):
            yield _best(tried)


def _best_sharing(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Return the outcome that holds the most, unless a mirrored head gains next to nothing in a tensor split.

    There, every rank would read the whole head for each token. On two ranks, only rounding tells the two apart.
    """
    if not outcomes:
        return None
    first, roomiest = outcomes[0], max(outcomes, key=_capacity)
    close = MIN_GAIN * first.fitting.largest_ctx_size >= roomiest.fitting.largest_ctx_size
    return first if close and first.fits and len(first.candidate.layout[-1]) > 1 else roomiest


def _until_useful(outcomes: Iterable[Outcome]) -> list[Outcome]:
    tried = []
    for outcome in outcomes:
        tried.append(outcome)
        if outcome.is_useful:
            break
    return tried


def _best(tried: Sequence[Outcome]) -> Outcome:
    return tried[-1] if tried[-1].is_useful else max(tried, key=_capacity)


def _capacity(outcome: Outcome) -> tuple[int, int]:
    return outcome.fitting.largest_ctx_size, -sum(outcome.missing().values())


def _spreads(problem: Problem) -> list[bool]:
    """Return the allowed answers to whether the drafter is split by layers, with the faster one first."""
    options = problem.options
    if problem.draft and options.split_mode_draft == "layer":
        if options.draft_inline:
            raise PlanRefused("--draft-inline keeps the drafter on one device: drop it, or --split-mode-draft layer.")
        return [True]
    may = problem.draft and options.split_mode_draft == "auto" and not (options.draft_inline or options.device_draft)
    return [False, True] if may and len(problem.budgets) > 1 else [False]


def _draft_neighbourhoods(problem: Problem, budgets: Sequence[DeviceBudget], layout: Layout) -> list[list[int]]:
    """Return the sets of devices to try for the drafter: the fast ones on the leader's machine, and then all."""
    anywhere = list(range(len(budgets)))
    floor = SLOW_MEMORY * min(budgets[device].bandwidth.memory for tier in layout for device in tier)
    node = budgets[layout[-1][0]].node
    near = [device for device, budget in enumerate(budgets) if budget.node == node and budget.bandwidth.memory >= floor]
    return [near, anywhere] if problem.draft and near != anywhere else [anywhere]


def _draft_hosts(budgets: Sequence[DeviceBudget], layout: Layout, options: PlanOptions, mirrored: bool) -> list[int]:
    hosts = [index for index, budget in enumerate(budgets) if options.device_draft in (None, budget.name)]
    if not hosts:
        names = ", ".join(budget.name for budget in budgets)
        raise PlanRefused(f"--device-draft {options.device_draft} is not among the devices: {names}.")
    if not options.draft_inline:
        return [host for host in hosts if not mirrored or host in layout[-1]]
    leader = layout[-1][0]
    if leader not in hosts:
        raise PlanRefused(
            f"--draft-inline runs the drafter on the leader's device, {budgets[leader].name}, "
            f"but --device-draft is {options.device_draft}: drop one of the two."
        )
    return [leader]
