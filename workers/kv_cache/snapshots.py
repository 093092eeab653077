"""When a slot's state is saved, so that a later sequence with the same prefix can start from it."""

from collections import OrderedDict
from dataclasses import dataclass

from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.planner.snapshots import MIN_SNAPSHOT_GAIN
from tandem.workers.kv_cache.page_pool import PagePool
from tandem.workers.protocol.step import SnapshotCopy

# A prompt's last tokens open the reply, and its reasoning. The next turn may spell them otherwise.
_UNSURE_TOKENS = 8


@dataclass
class _Checkpoint:
    index: int
    shared: bool = False  # Several chats begin with this prefix, so no chat supersedes it.
    superseded: bool = False  # Its chat has a newer checkpoint.
    spare: bool = False  # Its chat has another checkpoint to resume from, and no request has used this one.
    partner: bytes = b""  # A turn's checkpoints in the prompt and in the reply name each other.


@dataclass
class _Schedule:
    pauses: list[int]  # in the prompt, in order
    prompt_end: int
    next_in_reply: int
    last_in_prompt: bytes = b""
    last_in_reply: bytes = b""


class Checkpoints:
    """Each is named as the page at whose end it was taken.

    A sequence leaves one where its prompt parts from the known pages, one near the prompt's end, and one that moves
    along with its reply. With a count of 0 the pages are all the state there is, and any known prefix is reused.

    Eviction takes a checkpoint whose page is gone, then a superseded one, then a spare one, and only then the least
    recently used. So every chat keeps one checkpoint before any chat keeps two.
    """

    def __init__(self, count: int, pages: PagePool) -> None:
        self._count, self._pages = count, pages
        self._named: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._unused = list(range(count))
        self._schedules: dict[int, _Schedule] = {}
        self._copies: list[SnapshotCopy] = []

    def resumable(self, known: list[bytes]) -> list[bytes]:
        """The longest part of a known prefix that a sequence can start after."""
        length = len(known)
        while self._count and length and known[length - 1] not in self._named:
            length -= 1
        return known[:length]

    def resume(self, slot: int, known: list[bytes], length: int) -> int:
        """Give an empty slot the resumable part of a known prefix of its `length` tokens, and return its length."""
        names = self.resumable(known)
        pauses = [self._pages.adopt(slot, names)]
        if not self._count:
            return pauses[0]
        end = _page_start(length - _UNSURE_TOKENS)
        # Known pages after a chat's own newest checkpoint hold its reply, which no other chat will share.
        own_chat = bool(names) and not self._touch(names[-1]).shared
        for position in (end if own_chat else min(len(known) * PAGE_TOKENS, end), end):
            if position - pauses[-1] >= MIN_SNAPSHOT_GAIN:
                pauses.append(position)
        self._schedules[slot] = _Schedule(pauses[1:], end, _page_start(length + MIN_SNAPSHOT_GAIN + PAGE_TOKENS - 1))
        if names:
            self._schedules[slot].last_in_prompt = names[-1]
            self._copies.append(SnapshotCopy(slot, self._named[names[-1]].index, restore=True))
        return pauses[0]

    def pause(self, slot: int, end: int) -> int:
        """Where a run of the prompt must end, that would otherwise end there."""
        return min([end, *self._schedules[slot].pauses]) if self._count else end

    def prefilled(self, slot: int, computed: int) -> None:
        """Call it before each run of a prompt."""
        if not self._count or (schedule := self._schedules[slot]).pauses[:1] != [computed]:
            return
        name = self._pages.name_at(slot, schedule.pauses.pop(0))
        if earlier := self._named.get(schedule.last_in_prompt):
            self._supersede(earlier.partner)
            self._supersede(schedule.last_in_prompt)
        self._save(slot, name).shared |= computed < schedule.prompt_end
        schedule.last_in_prompt = name

    def decoded(self, slot: int, computed: int) -> None:
        """Call it before each decode run. The state can still be rolled back to any row of the run before."""
        if not self._count or computed < (schedule := self._schedules[slot]).next_in_reply:
            return
        if schedule.last_in_reply in self._named:
            self._unused.append(self._named.pop(schedule.last_in_reply).index)
        name = schedule.last_in_reply = self._pages.name_at(slot, schedule.next_in_reply)
        schedule.next_in_reply += MIN_SNAPSHOT_GAIN
        if (prompt := self._named.get(schedule.last_in_prompt)) and not prompt.shared:
            self._supersede(prompt.partner)
            prompt.partner = name
        self._save(slot, name, spare=prompt is not None).partner = schedule.last_in_prompt

    def take_copies(self) -> list[SnapshotCopy]:
        copies, self._copies = self._copies, []
        return copies

    def _save(self, slot: int, name: bytes, spare: bool = False) -> _Checkpoint:
        if name in self._named:
            return self._touch(name)
        self._named[name] = _Checkpoint(self._unused.pop() if self._unused else self._evict(), spare=spare)
        self._copies.append(SnapshotCopy(slot, self._named[name].index, restore=False))
        return self._named[name]

    def _touch(self, name: bytes) -> _Checkpoint:
        """A superseded checkpoint that is wanted again serves more than one chat."""
        self._named.move_to_end(name)
        checkpoint = self._named[name]
        checkpoint.spare = False
        if checkpoint.superseded:
            checkpoint.shared, checkpoint.superseded = True, False
        return checkpoint

    def _supersede(self, name: bytes) -> None:
        if checkpoint := self._named.get(name):
            checkpoint.superseded = not checkpoint.shared

    def _evict(self) -> int:
        def value(name: bytes) -> tuple[bool, ...]:
            return self._pages.knows(name), not self._named[name].superseded, not self._named[name].spare

        return self._named.pop(min(self._named, key=value)).index


def _page_start(position: int) -> int:
    return position - position % PAGE_TOKENS
