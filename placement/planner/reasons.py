"""Says why a layout was chosen, in the words that `tandem plan` prints."""

from collections.abc import Iterator, Sequence

from tandem.placement.planner.candidates import Candidate
from tandem.placement.planner.layouts import target_devices
from tandem.placement.planner.search import Choice, Outcome
from tandem.placement.planner.tiers import SLOW_MEMORY, machines, on_nvlink
from tandem.placement.schema.devices import DeviceBudget


def reasons(choice: Choice) -> tuple[str, ...]:
    """Return the lines to print. There are none if the flags left nothing to choose."""
    chosen = choice.chosen
    lines = []
    if len({each.layout for each in choice.candidates}) > 1:
        lines += [_headline(choice), *_links(chosen), *_left_out(chosen)]
    return (*lines, *_dense_weights(choice))


def runner_up(choice: Choice) -> str | None:
    if not (other := choice.runner_up):
        return None
    tiers = " | ".join(_names(other.budgets, tier, "+") for tier in other.candidate.layout)
    return f"{tiers}: {_verdict(other)}"


def _headline(choice: Choice) -> str:
    chosen, count = choice.chosen, len({each.layout for each in choice.candidates})
    if not chosen.is_useful:
        return f"of {count} layouts, it holds the most context"
    if chosen.candidate.seconds is None:
        passed = "the only one that holds the context" if choice.too_small else "the one with the widest tiers"
        return f"of {count} layouts, {passed}"
    faster = len({each.candidate.layout for each in choice.too_small} - {chosen.candidate.layout})
    lacking = f"; {faster} faster cannot hold the context" if faster else ""
    kind, later = "fits", choice.candidates[choice.candidates.index(chosen.candidate) :]
    if any((each.seconds or 0) < chosen.candidate.seconds for each in later):
        kind = "fits and sends no NVLink GPU's all-reduces over PCIe"
    return f"of {count} layouts, the fastest that {kind}: {_time(chosen.candidate)} by estimate{lacking}"


def _links(chosen: Outcome) -> Iterator[str]:
    budgets, layout = chosen.budgets, chosen.candidate.layout
    if chosen.candidate.seconds is not None:
        links: dict[str, list[str]] = {}
        for tier in (tier for tier in layout if len(tier) > 1):
            gpus = [budgets[device] for device in tier]
            link = "NVLink" if on_nvlink(gpus) else f"PCIe at {_rate(min(gpu.bandwidth.pcie for gpu in gpus))}"
            links.setdefault(link, []).append(_names(budgets, tier, "+"))
        yield from (f"{link} carries the all-reduces of {' and '.join(tiers)}" for link, tiers in links.items())
    if (count := len(machines(budgets, (tier[0] for tier in layout)))) > 1:
        yield f"it spans {count} machines: each tier stays inside one, and the network carries only what passes between"


def _left_out(chosen: Outcome) -> Iterator[str]:
    budgets = chosen.budgets
    used = [budgets[device] for tier in chosen.candidate.layout for device in tier]
    causes: dict[str, list[int]] = {}
    for device in target_devices(budgets):
        if budgets[device] not in used and budgets[device].optional:
            causes.setdefault(_cause(budgets[device], used), []).append(device)
    for cause, devices in causes.items():
        yield f"the model does not need {_names(budgets, devices, ', ')}: {cause}"


def _cause(budget: DeviceBudget, used: Sequence[DeviceBudget]) -> str:
    if budget.bandwidth.memory < SLOW_MEMORY * (fastest := max(each.bandwidth.memory for each in used)):
        return f"slow memory, {_rate(budget.bandwidth.memory)} against {_rate(fastest)}"
    if budget.node not in {each.node for each in used}:
        return "another machine"
    return f"a slow link, PCIe at {_rate(budget.bandwidth.pcie)}"


def _dense_weights(choice: Choice) -> Iterator[str]:
    chosen = choice.chosen.candidate
    for other in choice.candidates:
        if other.layout == chosen.layout and other.dense_weights != chosen.dense_weights:
            lacks_room = any(each.candidate is other for each in choice.too_small)
            verdict = "they would leave less room" if lacks_room else _time(other)
            yield f"dense weights are {chosen.dense_weights}: {_time(chosen)}; {other.dense_weights}, {verdict}"


def _verdict(outcome: Outcome) -> str:
    largest = outcome.fitting.largest_ctx_size
    room = f"room for {largest:,} tokens" if largest else "the model does not fit"
    return room if outcome.candidate.seconds is None else f"{_time(outcome.candidate)}, and {room}"


def _names(budgets: Sequence[DeviceBudget], devices: Sequence[int], between: str) -> str:
    return between.join(budgets[device].name for device in devices)


def _time(candidate: Candidate) -> str:
    return f"{1000 * (candidate.seconds or 0):.1f} ms a token"


def _rate(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:,.{int(bytes_a_second < 1e10)}f} GB/s"
