"""The queue of sequences that wait for a slot."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Generic, Protocol, TypeVar


class Grouped(Protocol):
    @property
    def group(self) -> Hashable: ...


Waiter = TypeVar("Waiter", bound=Grouped)


class WaitingQueue(Generic[Waiter]):
    """Preempted sequences go first. Then groups take turns, and the group with the fewest running sequences is next."""

    def __init__(self) -> None:
        self._preempted: deque[Waiter] = deque()
        self._groups: OrderedDict[Hashable, deque[Waiter]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Waiter]:
        return chain(self._preempted, *self._groups.values())

    def add(self, sequence: Waiter) -> None:
        self._groups.setdefault(sequence.group, deque()).append(sequence)
        self._length += 1

    def add_preempted(self, sequence: Waiter) -> None:
        self._preempted.appendleft(sequence)
        self._length += 1

    def peek(self, running: Iterable[Waiter]) -> Waiter:
        if self._preempted:
            return self._preempted[0]
        slots = Counter(sequence.group for sequence in running)
        for group, sequences in self._groups.items():
            if group not in slots:
                return sequences[0]
        return self._groups[min(self._groups, key=slots.__getitem__)][0]

    def remove(self, sequence: Waiter) -> None:
        """The rest of its group goes to the back of the queue."""
        self._length -= 1
        if sequence in self._preempted:
            self._preempted.remove(sequence)
            return
        others = self._groups.pop(sequence.group)
        others.remove(sequence)
        if others:
            self._groups[sequence.group] = others
