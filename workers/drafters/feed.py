"""Carries the target's features from the leader to the draft actor.

They go through host memory: shared where both are on one machine, and otherwise inside the message. So the drafter
needs no communicator, which would take its card's memory and could hang the leader's.
"""

import contextlib
from collections import defaultdict

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tandem.workers import host_memory
from tandem.workers.engine.step import Arrival, Grant, Step


class Parcel(Struct, array_like=True):
    steps: list[Step]  # all but the last have no runs
    shape: tuple[int, int]
    address: host_memory.Address | None
    data: bytes | None  # None where the far end has said that it can read the address


class Feed:
    """The leader's end. It holds one step's features, which must have been read before the next step's are put."""

    def __init__(self, like: Tensor, most_rows: int) -> None:
        size, self._address = most_rows * like.shape[1] * like.itemsize, None
        try:
            memory, self._address = host_memory.share(size)
        except (AttributeError, OSError):  # not Linux
            memory = torch.empty(size, dtype=torch.uint8)
        self._buffer = host_memory.pin(memory, like.device).view(like.dtype).view(most_rows, -1)
        self._step: Step | None = None
        self._held = self._buffer[:0]
        self._copied = torch.cuda.Event() if like.is_cuda else None
        # What a drafter that has missed steps must be told, to go on. Its cache keeps gaps, which cost only drafts.
        self._arrivals: dict[int, Arrival] = {}
        self._pages: defaultdict[int, list[int]] = defaultdict(list)
        self._missed = False

    @property
    def full(self) -> bool:
        return self._step is not None

    def put(self, step: Step, features: Tensor) -> None:
        self.drop()
        self._step, self._held = step, self._buffer[: len(features)].copy_(features, non_blocking=True)
        if self._copied:
            self._copied.record()

    def drop(self, unsent: Step | None = None) -> None:
        """The far end will not see the step that is held, nor this one."""
        for step in filter(None, (self._step, unsent)):
            self._note(step)
            self._missed = True
        self._step = None

    def start_again(self) -> None:
        self._missed = True

    def take(self, shared: bool) -> Parcel:
        steps = []
        if self._missed:
            grants = [Grant(slot, 0, list(pages)) for slot, pages in self._pages.items()]
            steps.append(Step(True, [], list(self._arrivals.values()), grants))
        held = self._held if self._step else self._buffer[:0]
        if self._step:
            self._note(self._step)
            steps.append(self._step)
            if self._copied:
                self._copied.synchronize()
        self._step, self._missed = None, False
        return Parcel(steps, (len(held), held.shape[1]), self._address, None if shared else held.numpy().tobytes())

    def _note(self, step: Step) -> None:
        self._arrivals |= {arrival.slot: replace(arrival, known=[]) for arrival in step.arrivals}
        for grant in step.grants:
            self._pages[grant.slot][grant.first :] = grant.pages


class Outlet:
    """The drafter's end."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._memory: Tensor | None = None
        self._tried = False

    @property
    def shared(self) -> bool:
        return self._memory is not None

    def open(self, parcel: Parcel) -> Tensor:
        if parcel.address and not self._tried:
            self._tried = True
            with contextlib.suppress(OSError):
                self._memory = host_memory.pin(host_memory.attach(parcel.address), self._device)
        rows, width = parcel.shape
        if not rows:
            return torch.empty(0, width, dtype=self._dtype)
        memory = self._memory if parcel.data is None else torch.frombuffer(bytearray(parcel.data), dtype=torch.uint8)
        assert memory is not None
        return memory.view(self._dtype)[: rows * width].view(rows, width)

    def finish(self) -> None:
        """Wait until the features have been read."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
