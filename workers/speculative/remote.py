"""A drafter in another process: the leader's proxy for it, and the loop at its end of the link."""

import contextlib
import logging
import os
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from tandem.placement.schema.plan import Plan
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel
from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.speculative.hidden_states import HiddenStateReceiver, HiddenStateSender, Parcel

log = logging.getLogger(__name__)

_DEADLINE_SECONDS = 1.0
_LONGEST_REST_SECONDS = 60.0
_LONGEST_ANSWER_BYTES = 1 << 24
_FEWEST_ROWS_TO_CATCH_UP = 64  # Fewer can go with the next question.
_AWAKE_SECONDS = 0.05  # how long each end watches for the other on GPUs, where it keeps no core from the work


class Question(Struct, array_like=True):
    """Everything that has happened since the last question, in this order, and the drafts that are wanted."""

    step: int
    ended: list[int]
    new_sequences: list[NewSequence]
    observed: dict[int, list[int]]
    parcel: Parcel | None
    ask: DraftRequest | None


class Answer(Struct, array_like=True):
    step: int
    drafts: dict[int, list[int]]
    shares_memory: bool = False


class RemoteDrafter(Drafter):
    """Whatever the far end does, the cost is drafts. A late one is not asked again until it has answered.

    Once is usual, after a long prompt. One that keeps being late is rested for longer each time.
    """

    def __init__(
        self,
        vocabulary_size: int,
        feed: HiddenStateSender | None = None,
        deadline: float | None = None,
        on_gpu: bool = False,
    ) -> None:
        self.meanwhile: Callable[[], None] = lambda: None  # called while the far end works
        self._awake_seconds = _AWAKE_SECONDS * on_gpu
        self._vocabulary_size, self._feed, self._deadline = vocabulary_size, feed, deadline or _deadline()
        self._link: Channel | None = None
        self._step = 0
        self._unanswered = self._shares_memory = self._introduced = False
        self._rest_seconds, self._rests_until = 0.0, 0.0
        self._sequences: dict[int, tuple[NewSequence, list[int]]] = {}
        self._told: dict[int, int] = {}  # how many of each slot's tokens the far end has
        self._ended: list[int] = []

    def attach(self, link: Channel) -> None:
        self._detach()
        link.set_timeout(self._deadline)
        self._link, self._introduced = link, False

    def add_sequence(self, arrival: NewSequence) -> None:
        self._sequences[arrival.slot] = arrival, []

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        self._sequences[slot][1].extend(tokens)

    def remove_sequence(self, slot: int) -> None:
        del self._sequences[slot]
        if self._told.pop(slot, None) is not None:
            self._ended.append(slot)

    def on_step(self, step: Step, seen: TargetStates) -> None:
        """Steps go with the next question, or by themselves once the feed has no more room.

        The first question has no rows, so that the far end has mapped the feed before any must travel.
        """
        if self._feed is None:
            return
        if not self._feed.has_room(seen) or self._unanswered or not self._introduced:
            self._introduced = True
            self._exchange(None)
        if self._link and not self._unanswered:
            self._feed.put(step, seen)
        else:
            self._feed.drop(step)

    def catch_up(self) -> None:
        if self._feed and self._feed.rows >= _FEWEST_ROWS_TO_CATCH_UP:
            self._exchange(None)

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        return self._exchange(ask)

    def _exchange(self, ask: DraftRequest | None) -> dict[int, list[int]]:
        if self._link is None:
            return {}
        try:
            return self._ask(self._link, ask)
        except (EOFError, OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("Going on without the drafter: %s", str(error) or "its link closed")
            self._detach()
            return {}

    def _ask(self, link: Channel, ask: DraftRequest | None) -> dict[int, list[int]]:
        if not self._caught_up(link):
            return {}
        self._step += 1
        counts = ask.lengths if ask else {}
        ended, self._ended = self._ended, []
        told = () if self._feed else counts  # One that follows the steps has their tokens.
        arrivals = [self._sequences[slot][0] for slot in told if slot not in self._told]
        observed = {slot: self._sequences[slot][1][self._told.get(slot, 0) :] for slot in told}
        self._told |= {slot: len(self._sequences[slot][1]) for slot in told}
        parcel = self._feed.take(self._shares_memory) if self._feed else None
        with HEARTBEAT.rest:
            link.send(Question(self._step, ended, arrivals, observed, parcel, ask))
        self.meanwhile()
        with HEARTBEAT.rest:
            awake = min(self._awake_seconds, self._deadline)
            self._unanswered = not (link.watch(awake) or link.ready(self._deadline - awake))
        if self._unanswered:
            if self._rest_seconds:
                log.warning(
                    "The drafter took over %g s again, so nothing is drafted for %g s.",
                    self._deadline,
                    self._rest_seconds,
                )
            self._rests_until = time.monotonic() + self._rest_seconds
            self._rest_seconds = min(max(4 * self._deadline, 2 * self._rest_seconds), _LONGEST_REST_SECONDS)
            return {}
        self._rest_seconds = 0.0
        answer = _receive_answer(link)
        if answer.step != self._step:
            raise ValueError(f"it answered step {answer.step} in step {self._step}")
        for slot, draft in answer.drafts.items():
            if len(draft) > counts.get(slot, -1) or not all(0 <= token < self._vocabulary_size for token in draft):
                raise ValueError("it proposed tokens that were not asked for, or that the target does not have")
        self._shares_memory = answer.shares_memory
        return answer.drafts

    def _caught_up(self, link: Channel) -> bool:
        if self._unanswered and time.monotonic() >= self._rests_until and link.ready():
            self._shares_memory, self._unanswered = _receive_answer(link).shares_memory, False
        return not self._unanswered

    def _detach(self) -> None:
        if self._link:
            self._link.close()
        if self._feed:
            self._feed.drop()
        self._link, self._unanswered, self._shares_memory, self._told, self._ended = None, False, False, {}, []


def all_on_gpus(plan: Plan) -> bool:
    return all(device.kind == "cuda" for device in plan.devices)


def _receive_answer(link: Channel) -> Answer:
    with HEARTBEAT.rest:
        return link.receive(Answer, _LONGEST_ANSWER_BYTES)


def _deadline() -> float:
    text = os.environ.get("TANDEM_DRAFT_DEADLINE", "").strip() or str(_DEADLINE_SECONDS)
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= 3600:
            return float(text)
    raise ValueError(f"TANDEM_DRAFT_DEADLINE must be from 0.001 to 3600 seconds, not {text!r}")


def answer_questions(drafter: Drafter, link: Channel, outlet: HiddenStateReceiver, on_gpu: bool) -> None:
    """Returns only by raising, as when the leader closes the link."""
    while True:
        with HEARTBEAT.rest:
            question: Question = link.receive(Question)
        HEARTBEAT.beats += 1
        for slot in question.ended:
            drafter.remove_sequence(slot)
        for arrival in question.new_sequences:
            drafter.add_sequence(arrival)
        for slot, tokens in question.observed.items():
            drafter.append_tokens(slot, tokens)
        if question.parcel:
            for step, seen in outlet.open(question.parcel):
                drafter.on_step(step, seen)
        drafts = drafter.propose(question.ask) if question.ask else {}
        outlet.finish()
        link.send(Answer(question.step, drafts, outlet.shared))
        if on_gpu and question.ask:
            with HEARTBEAT.rest:
                link.watch(_AWAKE_SECONDS)
