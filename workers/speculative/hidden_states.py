"""Carries the target's features from the leader to the draft actor.

They go through host memory: shared where both are on one machine, and otherwise inside the message. So the drafter
needs no communicator, which would take its card's memory and could hang the leader's.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tandem.workers.device import host_memory
from tandem.workers.protocol.step import NewSequence, PageTableUpdate, Step, TokenSpan
from tandem.workers.runner.model_runner import TargetStates

log = logging.getLogger(__name__)


class Parcel(Struct, array_like=True):
    steps: list[Step]  # their rows lie one after another
    tokens: list[int]  # of those rows; the steps' own may stand for tokens that were still on the device
    width: int
    address: host_memory.Address | None
    data: bytes | None  # None where the far end has said that it can read the address


class HiddenStateSender:
    """The leader's end. What has been taken must have been read before more is put."""

    def __init__(self, like: Tensor, max_step_tokens: int) -> None:
        size, self._address = max_step_tokens * like.shape[1] * like.itemsize, None
        try:
            memory, self._address = host_memory.share(size)
        except (AttributeError, OSError):  # not Linux
            memory = torch.empty(size, dtype=torch.uint8)
        features = host_memory.pin(memory, like.device).view(like.dtype).view(max_step_tokens, -1)
        self._held = TargetStates(torch.empty(max_step_tokens, dtype=torch.int32, pin_memory=like.is_cuda), features)
        self._steps: list[Step] = []
        self.rows = 0
        self._copied = torch.cuda.Event() if like.is_cuda else None
        # What a drafter that has missed steps must be told, to go on. Its cache keeps gaps, which cost only drafts.
        self._arrivals: dict[int, NewSequence] = {}
        self._pages: defaultdict[int, list[int]] = defaultdict(list)
        self._missed = False

    def has_room(self, seen: TargetStates) -> bool:
        return self.rows + len(seen.tokens) <= len(self._held.tokens)

    def put(self, step: Step, seen: TargetStates) -> None:
        for into, rows in zip(self._held, seen, strict=True):
            into[self.rows : self.rows + len(rows)].copy_(rows, non_blocking=True)
        self._steps.append(step)
        self.rows += len(seen.tokens)
        if self._copied:
            self._copied.record()

    def drop(self, *unsent: Step) -> None:
        """The far end will see neither the steps that are held nor these."""
        self._steps += unsent
        self._clear()
        self._missed = True

    def take(self, shared: bool) -> Parcel:
        steps = self._steps
        if self._missed:
            grants = [PageTableUpdate(slot, 0, list(pages)) for slot, pages in self._pages.items()]
            steps = [Step(True, [], list(self._arrivals.values()), grants), *steps]
        if self._copied:
            self._copied.synchronize()
        tokens, features = (each[: self.rows] for each in self._held)
        self._clear()
        self._missed = False
        data = None if shared else features.numpy().tobytes()
        return Parcel(steps, tokens.tolist(), features.shape[1], self._address, data)

    def _clear(self) -> None:
        for step in self._steps:
            self._arrivals |= {arrival.slot: replace(arrival, known=[]) for arrival in step.new_sequences}
            for grant in step.page_table_updates:
                self._pages[grant.slot][grant.first :] = grant.pages
        self._steps, self.rows = [], 0


class HiddenStateReceiver:
    """The drafter's end."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._memory: Tensor | None = None
        self._tried = False

    @property
    def shared(self) -> bool:
        return self._memory is not None

    def open(self, parcel: Parcel) -> Iterator[tuple[Step, TargetStates]]:
        if parcel.address and not self._tried:
            self._tried = True
            try:
                self._memory = host_memory.pin(host_memory.attach(parcel.address), self._device)
            except OSError as error:
                log.warning("The target's features will travel in messages, which is slower: %s", error)
        memory = torch.frombuffer(bytearray(parcel.data), dtype=torch.uint8) if parcel.data else self._memory
        flat = torch.empty(0, dtype=self._dtype) if memory is None else memory.view(self._dtype)
        features, tokens = flat.view(-1, parcel.width), torch.tensor(parcel.tokens, dtype=torch.int32)
        for step, rows in _joined(parcel.steps):
            yield step, TargetStates(tokens[rows], features[rows])

    def finish(self) -> None:
        """Wait until the features have been read."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _joined(steps: list[Step]) -> Iterator[tuple[Step, slice | list[int]]]:
    """Each step and its rows. Those of one token a sequence, which pile up while the drafter rests, become one."""
    groups: list[list[tuple[Step, int]]] = []
    for step, first in zip(steps, accumulate((_rows(step) for step in steps), initial=0), strict=False):
        if groups and _continues(groups[-1][-1][0], step):
            groups[-1].append((step, first))
        else:
            groups.append([(step, first)])
    for group in groups:
        opening, first = group[0]
        if len(group) == 1:
            yield opening, slice(first, first + _rows(opening))
            continue
        starts: dict[int, int] = {}
        rows: defaultdict[int, list[int]] = defaultdict(list)
        for step, first in group:
            for row, run in enumerate(step.spans, first):
                starts.setdefault(run.slot, run.start)
                rows[run.slot].append(row)
        runs = [TokenSpan(slot, start, [0] * len(rows[slot])) for slot, start in starts.items()]
        grants = [grant for step, _ in group for grant in step.page_table_updates]
        order = [row for slot in starts for row in rows[slot]]
        # A slice is still pinned memory; gathered rows are a copy, and go to the device far slower.
        taken = slice(order[0], order[-1] + 1) if len(runs) == 1 else order
        yield replace(opening, prefill=True, spans=runs, page_table_updates=grants), taken


def _rows(step: Step) -> int:
    return sum(len(run.tokens) for run in step.spans)


def _continues(before: Step, step: Step) -> bool:
    """A sequence that has left may have given its page to another."""
    same_slots = [run.slot for run in before.spans] == [run.slot for run in step.spans]
    return same_slots and _is_plain(before) and _is_plain(step) and not (step.new_sequences or step.copies)


def _is_plain(step: Step) -> bool:
    return not step.prefill and _rows(step) == len(step.spans)
