"""Reserves devices through Ray, surveys them, plans, and says how to start each process of the plan."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.placement.devices import Offer
from tandem.placement.plan import Plan, Process
from tandem.placement.request import Request, card_names
from tandem.placement.reservation import TASK_SECONDS, Reservation, seeing_every_card
from tandem.placement.survey import Card, have_peer_access, survey_cards
from tandem.placement.wishes import DevicesUnavailable

DEADLINE_SECONDS = 60.0  # for GPUs that others hold to come free

Planner = Callable[[Sequence[Offer]], Plan]
Probe = Callable[[], list[Card]]


class Placement:
    """A plan, and the GPUs held for it. Its options start an actor, and start it again after a death."""

    def __init__(self, plan: Plan, reservation: Reservation | None = None, cards: Sequence[Card] = ()) -> None:
        self.plan = plan
        self._reservation = reservation
        self._cards = {card.uuid: card for card in cards}

    @property
    def peer_access(self) -> bool:
        """False if the shards are on several cards, of which none can address another's memory."""
        return self._reservation is None or have_peer_access({self._card(shard) for shard in self.plan.shards})

    def shard_options(self, rank: int) -> dict[str, Any]:
        """For `.options()`: num_cpus, num_gpus, scheduling_strategy and runtime_env."""
        return self._options(self.plan.shards[rank], earlier=self.plan.shards[:rank])

    def draft_options(self) -> dict[str, Any]:
        if self.plan.draft is None or self.plan.draft.inline:
            raise ValueError("the plan has no draft actor")
        return self._options(self.plan.draft.parts[0], earlier=self.plan.shards)

    def release(self) -> None:
        """Gives the GPUs back, which ends any actor still on them. CPU workers hold nothing, so are left running."""
        if self._reservation:
            self._reservation.keep(())

    def _options(self, process: Process, earlier: Sequence[Process]) -> dict[str, Any]:
        if self._reservation is None:
            return _on_node(self.plan.devices[process.device].node)
        # A card's first process takes it in Ray's books; the others run beside it and ask for nothing.
        card = self._card(process)
        return self._reservation.options(card.ordinal, owns_card=card not in map(self._card, earlier))

    def _card(self, process: Process) -> Card:
        return self._cards[self.plan.devices[process.device].uuid or ""]


class Controller:
    """Works from any process joined to Ray. Its calls block. `probe` runs on the node that has the cards."""

    def __init__(self, probe: Probe = survey_cards, deadline_seconds: float = DEADLINE_SECONDS) -> None:
        self._probe = probe
        self._seconds = deadline_seconds

    def place(self, devices: Sequence[str] | None, make_plan: Planner, device_draft: str | None = None) -> Placement:
        """Raises PlanRefused, or whatever `make_plan` raises, and then holds nothing."""
        request = Request(devices, device_draft)
        here = ray.get_runtime_context().get_node_id()
        gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
        if request.names_cpu or not (request.ordinals or any(gpus.values())):
            return Placement(make_plan(request.on_cpu(here)))

        # This node is the one sure to have the model's files.
        node = here if gpus[here] > max(request.ordinals, default=0) else max(gpus, key=gpus.__getitem__)
        if absent := {ordinal for ordinal in request.ordinals if ordinal >= gpus[node]}:
            raise DevicesUnavailable(f"There is no {card_names(absent)}: Ray has {card_names(set(range(gpus[node])))}.")
        reservation = Reservation(node, gpus[node])
        try:
            cards = self._reserve_and_survey(reservation, request)
            plan = make_plan(request.on_cards(cards, node))
            used = {device.uuid for device in plan.devices}
            reservation.keep([card.ordinal for card in cards if card.uuid in used])
        except BaseException:
            reservation.keep(())
            raise
        return Placement(plan, reservation, cards)

    def _reserve_and_survey(self, reservation: Reservation, request: Request) -> list[Card]:
        try:
            reservation.wait(request.ordinals, take_all=not request.devices, seconds=self._seconds)
            survey = _run_probe.options(**_on_node(reservation.node)).remote(self._probe)
            cards: list[Card] = ray.get(survey, timeout=TASK_SECONDS)
        except GetTimeoutError:
            raise DevicesUnavailable(
                f"The survey of the GPUs did not finish within {TASK_SECONDS:g} s. "
                f"Check nvidia-smi and the load on Ray node {reservation.node}."
            ) from None
        except RayTaskError as error:
            raise DevicesUnavailable(str(error.cause)) from error
        seen = {card.ordinal for card in cards}
        if unseen := reservation.ordinals - seen:
            raise DevicesUnavailable(
                f"Ray granted {card_names(unseen)}, but CUDA sees {card_names(seen)}. "
                "Check the driver, CUDA_VISIBLE_DEVICES and Ray's --num-gpus."
            )
        return [card for card in cards if card.ordinal in reservation.ordinals]


def _on_node(node: str | None) -> dict[str, Any]:
    assert node is not None
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return seeing_every_card() | {"num_gpus": 0, "scheduling_strategy": strategy}


@ray.remote(max_calls=1)  # CUDA reads its environment once, and a worker that has opened the driver keeps it open
def _run_probe(probe: Probe) -> list[Card]:
    return probe()
