"""When a slot's state is saved, so that a later sequence with the same prefix can start from it."""

from collections import OrderedDict
from dataclasses import dataclass

from tandem.kernels.interface import PAGE_TOKENS
from tandem.workers.engine.pages import PagePool
from tandem.workers.engine.step import Copy

# A checkpoint costs a copy, and in a prompt one more step. It must spare this many tokens.
LEAST_GAIN = 256
# A prompt's last tokens open the reply, and its reasoning. The next turn may spell them otherwise.
_UNSURE_TOKENS = 8


@dataclass
class _Schedule:
    pauses: list[int]  # in the prompt, in order
    next_in_reply: int
    last_in_reply: bytes = b""


class Checkpoints:
    """Each is named as the page at whose end it was taken. The least recently used is given up first.

    A sequence leaves one where its prompt parts from the known pages, one near the prompt's end, and one that moves
    along with its reply. With a count of 0 the pages are all the state there is, and any known prefix is reused.
    """

    def __init__(self, count: int, pages: PagePool) -> None:
        self._count, self._pages = count, pages
        self._named: OrderedDict[bytes, int] = OrderedDict()
        self._unused = list(range(count))
        self._schedules: dict[int, _Schedule] = {}
        self._copies: list[Copy] = []

    def resume(self, slot: int, tokens: list[int]) -> int:
        """Give an empty slot the longest prefix of its tokens that it can start after, and return its length."""
        names = self._pages.known_prefix(tokens)
        if not self._count:
            return self._pages.adopt(slot, names)
        fork = len(names) * PAGE_TOKENS
        while names and names[-1] not in self._named:
            names.pop()
        if names:
            self._named.move_to_end(names[-1])
            self._copies.append(Copy(slot, self._named[names[-1]], restore=True))
        pauses = [self._pages.adopt(slot, names)]
        end = _page_start(len(tokens) - _UNSURE_TOKENS)
        for position in (min(fork, end), end):
            if position - pauses[-1] >= LEAST_GAIN:
                pauses.append(position)
        self._schedules[slot] = _Schedule(pauses[1:], _page_start(len(tokens) + LEAST_GAIN + PAGE_TOKENS - 1))
        return pauses[0]

    def pause(self, slot: int, end: int) -> int:
        """Where a run of the prompt must end, that would otherwise end there."""
        return min([end, *self._schedules[slot].pauses]) if self._count else end

    def prefilled(self, slot: int, computed: int) -> None:
        """Call it before each run of a prompt."""
        if self._count and (pauses := self._schedules[slot].pauses) and pauses[0] == computed:
            self._save(slot, self._pages.name_at(slot, pauses.pop(0)))

    def decoded(self, slot: int, computed: int) -> None:
        """Call it before each decode run. The state can still be rolled back to any row of the run before."""
        if not self._count or computed < (schedule := self._schedules[slot]).next_in_reply:
            return
        if schedule.last_in_reply in self._named:
            self._unused.append(self._named.pop(schedule.last_in_reply))
        schedule.last_in_reply = self._pages.name_at(slot, schedule.next_in_reply)
        schedule.next_in_reply += LEAST_GAIN
        self._save(slot, schedule.last_in_reply)

    def take_copies(self) -> list[Copy]:
        copies, self._copies = self._copies, []
        return copies

    def _save(self, slot: int, name: bytes) -> None:
        if name not in self._named:
            self._named[name] = self._unused.pop() if self._unused else self._named.popitem(last=False)[1]
            self._copies.append(Copy(slot, self._named[name], restore=False))


def _page_start(position: int) -> int:
    return position - position % PAGE_TOKENS
