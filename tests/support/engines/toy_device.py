"""A fake device for the scheduler's tests. Its next token is a hash of everything in the sequence's pages."""

from msgspec.structs import astuple

from tandem.kernels.batch import PAGE_TOKENS
from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import PENDING_TOKEN


def next_token(tokens):
    return hash(tuple(tokens)) % 97


def plain(request):
    """Return the output of plain decoding."""
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class ScriptedDrafter(Drafter):
    """Each of its drafts is right for exactly `right` tokens."""

    def __init__(self, right):
        self.right, self.tokens = right, {}

    def add_sequence(self, sequence):
        assert sequence.slot not in self.tokens
        self.tokens[sequence.slot] = []

    def append_tokens(self, slot, tokens):
        self.tokens[slot] += tokens

    def propose(self, request):
        lengths = request.lengths
        assert [(span.start, span.tokens) for span in request.last_tokens] == [
            (len(self.tokens[slot]) - 1, self.tokens[slot][-1:]) for slot in lengths
        ]
        drafts = {slot: [] for slot in lengths}
        for slot, count in lengths.items():
            for i in range(count):
                drafts[slot].append(next_token(self.tokens[slot] + drafts[slot]) + (i == self.right))
        return drafts

    def remove_sequence(self, slot):
        del self.tokens[slot]


class ToyDevice:
    """If `recurrent`, it also keeps each slot's tokens as a state that can roll back only within the last span."""

    def __init__(self, recurrent):
        self.table, self.cache, self.last_sampled = {}, {}, {}
        self.recurrent, self.states, self.snapshots = recurrent, {}, {}
        self.ram, self.disk, self.damaged, self.storing = {}, {}, set(), []

    def on_disk(self, page_hash, snapshot):
        return (page_hash, snapshot) in self.disk

    def apply(self, step):
        """Run a step's snapshot copies and transfers, and return which reads succeeded."""
        assert all(self.page(page) == cells for page, cells in self.storing), "a page changed while it was being copied"
        self.storing, intact = [] if step.page_table_updates else self.storing, []
        for slot, snapshot, restore in map(astuple, step.snapshot_copies):
            if restore:
                self.states[slot] = self.snapshots[snapshot]
            else:
                self.snapshots[snapshot] = self.states[slot]
        for kind, slots, pages, hashes, snapshots in map(astuple, step.transfers):
            rows = self.snapshots if snapshots else self.ram
            for slot, other in zip(slots, pages or hashes, strict=kind != "flush"):
                if kind.startswith("store"):
                    rows[slot] = self.page(other)
                    self.storing += [(other, rows[slot])] * (kind == "store_async")
                elif kind == "load":
                    self.storing = []
                    self.cache |= {(other, i): token for i, token in enumerate(rows[slot])}
                elif kind == "write":
                    self.disk[other, snapshots] = rows[slot]
                    self.damaged.discard((other, snapshots))
                else:
                    intact.append((other, snapshots) not in self.damaged)
                    rows[slot] = self.disk[other, snapshots] if intact[-1] else None
        return intact

    def page(self, page):
        return [self.cache[page, i] for i in range(PAGE_TOKENS)]

    def run(self, step):
        self.apply(step)
        for update in step.page_table_updates:
            self.table |= {(update.slot, update.first + i): page for i, page in enumerate(update.pages)}
        sampled = []
        for span in step.spans:
            end = span.start + len(span.tokens)
            cells = [(self.table[span.slot, i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(end)]
            for cell, token in zip(cells[span.start :], span.tokens, strict=True):
                self.cache[cell] = self.last_sampled[span.slot] if token == PENDING_TOKEN else token
            held = [self.cache[cell] for cell in cells]
            if self.recurrent and span.start:
                committed, state = self.states[span.slot]
                assert committed <= span.start and state[: span.start] == held[: span.start]
            self.states[span.slot] = end if step.prefill else span.start + 1, held
            sampled += [next_token(held[:n]) for n in range(end if step.prefill else span.start + 1, end + 1)]
            self.last_sampled[span.slot] = sampled[-1]
        return sampled
