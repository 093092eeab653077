"""The queue of sequences that wait for a slot."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

from tandem.workers.engine.sequence import Sequence


class WaitingQueue:
    """A fair queue. Preempted sequences go first, and then the group that has the fewest running sequences."""

    def __init__(self) -> None:
        self._preempted: deque[Sequence] = deque()
        self._groups: OrderedDict[Hashable, deque[Sequence]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._preempted, *self._groups.values())

    def add(self, sequence: Sequence) -> None:
        self._groups.setdefault(sequence.group, deque()).append(sequence)
        self._length += 1

    def add_preempted(self, sequence: Sequence) -> None:
        self._preempted.appendleft(sequence)
        self._length += 1

    def peek(self, running: Iterable[Sequence]) -> Sequence:
        """Return the sequence to admit next."""
        if self._preempted:
            return self._preempted[0]
        num_running = Counter(sequence.group for sequence in running)
        for group, sequences in self._groups.items():
            if group not in num_running:
                return sequences[0]
        return self._groups[min(self._groups, key=num_running.__getitem__)][0]

    def remove(self, sequence: Sequence) -> None:
        """Remove a sequence, and move the rest of its group to the back of the queue."""
        self._length -= 1
        if sequence in self._preempted:
            self._preempted.remove(sequence)
            return
        others = self._groups.pop(sequence.group)
        others.remove(sequence)
        if others:
            self._groups[sequence.group] = others
