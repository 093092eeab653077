"""Choosing among the layouts that the wishes allow."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tandem.placement.memory.context import Context, wanted_context
from tandem.placement.memory.runtime import runtime_bytes
from tandem.placement.planner.candidates import Candidate, candidates
from tandem.placement.planner.drafter import Drafter, Sharing, sharings
from tandem.placement.planner.fitting import Fitting
from tandem.placement.planner.layouts import capped, explicit_shares, target_devices
from tandem.placement.planner.tiers import SLOW_MEMORY, Layout
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused

USEFUL_CTX_SIZE = 4096  # with no --ctx-size, a faster layout gives way if it holds less than this


@dataclass(frozen=True)
class Problem:
    target: Footprint
    draft: Footprint | None
    budgets: Sequence[DeviceBudget]
    wishes: PlanOptions


@dataclass(frozen=True)
class Outcome:
    """The best that can be done, whether or not it fits."""

    budgets: list[DeviceBudget]  # within --device-memory
    context: Context
    candidate: Candidate
    sharing: Sharing
    fitting: Fitting

    @property
    def ctx_size(self) -> int:
        return max(self.context.least, min(self.context.most, self.fitting.largest_ctx_size))

    @property
    def fits(self) -> bool:
        return self.fitting.largest_ctx_size >= self.context.least

    @property
    def is_useful(self) -> bool:
        return self.fits and self.ctx_size >= min(USEFUL_CTX_SIZE, self.context.most)

    def missing(self) -> dict[int, int]:
        return self.fitting.missing(self.fitting.split_for(self.ctx_size), self.ctx_size)


@dataclass(frozen=True)
class Choice:
    candidates: list[Candidate]
    chosen: Outcome
    too_small: list[Outcome]  # those that were passed over for lack of room
    runner_up: Outcome | None = None  # in another layout


def search(problem: Problem) -> Outcome:
    """Raises PlanRefused for wishes that no amount of memory would meet."""
    return choose(problem, with_runner_up=False).chosen


def choose(problem: Problem, with_runner_up: bool = True) -> Choice:
    """The fastest candidate that holds a useful context; failing that, the roomiest."""
    if not target_devices(problem.budgets):
        raise PlanRefused("There is no device to place the model on.")
    if len({budget.kind for budget in problem.budgets}) > 1:
        names = ", ".join(budget.name for budget in problem.budgets)
        raise PlanRefused(f"The devices must be all GPUs or all CPU workers, not {names}.")
    budgets = capped(problem.budgets, problem.wishes.device_memory)
    ranked = candidates(problem.target, budgets, problem.wishes)
    outcomes = _outcomes(problem, budgets, ranked)
    tried = _until_useful(outcomes)
    if not tried:
        raise PlanRefused(
            f"--shared-head mirror needs the drafter on a device of the last tier, and {problem.wishes.device_draft} "
            "is not one: drop --device-draft, or use --shared-head copy."
        )
    chosen = _best(tried)
    too_small = [each for each in tried if each is not chosen]
    others = (each for each in chain(too_small, outcomes) if each.candidate.layout != chosen.candidate.layout)
    rivals = _until_useful(others) if with_runner_up and chosen.fits else []
    return Choice(ranked, chosen, too_small, _best(rivals) if rivals else None)


def _outcomes(problem: Problem, budgets: list[DeviceBudget], ranked: Sequence[Candidate]) -> Iterator[Outcome]:
    """The best of each candidate, worked out only when it is asked for."""
    wishes = problem.wishes
    context = wanted_context(problem.target, problem.draft, budgets[0].kind, wishes)
    shares = explicit_shares(budgets, wishes.tensor_split)
    runtime = 0 if wishes.draft_inline else runtime_bytes(budgets[0].kind)
    ways: dict[str, list[Sharing]] = {}

    def each_way(candidate: Candidate, near: list[int], spread: bool) -> Iterator[Outcome]:
        layout = candidate.layout
        for way in ways[candidate.dense_weights]:
            drafter = None
            if way.draft:
                hosts = _draft_hosts(budgets, layout, wishes, mirrored=way.name == "mirror")
                if not (hosts := [host for host in hosts if host in near]):
                    continue
                drafter = Drafter(way.draft, budgets, hosts, runtime, spread)
            fitting = Fitting(way.target, drafter, budgets, layout, context, shares)
            yield Outcome(budgets, context, candidate, way, fitting)

    for candidate in ranked:
        if (name := candidate.dense_weights) not in ways:
            ways[name] = sharings(candidate.target, problem.draft, wishes.shared_head, context.max_positions)
        attempts = (
            max(each_way(candidate, near, spread), key=_roominess, default=None)
            for spread in _spreads(problem)
            for near in _reaches(problem, budgets, candidate.layout)
        )
        if tried := _until_useful(filter(None, attempts)):
            yield _best(tried)


def _until_useful(outcomes: Iterable[Outcome]) -> list[Outcome]:
    tried = []
    for outcome in outcomes:
        tried.append(outcome)
        if outcome.is_useful:
            break
    return tried


def _best(tried: Sequence[Outcome]) -> Outcome:
    return tried[-1] if tried[-1].is_useful else max(tried, key=_roominess)


def _roominess(outcome: Outcome) -> tuple[int, int]:
    return outcome.fitting.largest_ctx_size, -sum(outcome.missing().values())


def _spreads(problem: Problem) -> list[bool]:
    """Whether to split the drafter by layers: each allowed answer, the faster first."""
    wishes = problem.wishes
    if problem.draft and wishes.split_mode_draft == "layer":
        if wishes.draft_inline:
            raise PlanRefused("--draft-inline keeps the drafter on one device: drop it, or --split-mode-draft layer.")
        return [True]
    may = problem.draft and wishes.split_mode_draft == "auto" and not (wishes.draft_inline or wishes.device_draft)
    return [False, True] if may and len(problem.budgets) > 1 else [False]


def _reaches(problem: Problem, budgets: Sequence[DeviceBudget], layout: Layout) -> list[list[int]]:
    """Where to look for the drafter's home: first on the leader's machine and on no slow card, then anywhere."""
    anywhere = list(range(len(budgets)))
    floor = SLOW_MEMORY * min(budgets[device].bandwidth.memory for tier in layout for device in tier)
    node = budgets[layout[-1][0]].node
    near = [device for device, budget in enumerate(budgets) if budget.node == node and budget.bandwidth.memory >= floor]
    return [near, anywhere] if problem.draft and near != anywhere else [anywhere]


def _draft_hosts(budgets: Sequence[DeviceBudget], layout: Layout, wishes: PlanOptions, mirrored: bool) -> list[int]:
    hosts = [index for index, budget in enumerate(budgets) if wishes.device_draft in (None, budget.name)]
    if not hosts:
        names = ", ".join(budget.name for budget in budgets)
        raise PlanRefused(f"--device-draft {wishes.device_draft} is not among the devices: {names}.")
    if not wishes.draft_inline:
        return [host for host in hosts if not mirrored or host in layout[-1]]
    leader = layout[-1][0]
    if leader not in hosts:
        raise PlanRefused(
            f"--draft-inline runs the drafter on the leader's device, {budgets[leader].name}, "
            f"but --device-draft is {wishes.device_draft}: drop one of the two."
        )
    return [leader]
