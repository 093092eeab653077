"""A device for the scheduler's tests, whose next token is a hash of everything in the sequence's pages."""

from msgspec.structs import astuple

from tandem.kernels.batch import PAGE_TOKENS
from tandem.workers.protocol.step import PENDING_TOKEN


def next_token(tokens):
    return hash(tuple(tokens)) % 97


def plain(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class ToyDevice:
    """If recurrent, it also keeps each slot's tokens as a state that rolls back within the last decode run only."""

    def __init__(self, recurrent):
        self.table, self.cache, self.latest = {}, {}, {}
        self.recurrent, self.states, self.checkpoints = recurrent, {}, {}

    def run(self, step):
        for slot, checkpoint, restore in map(astuple, step.copies):
            if restore:
                self.states[slot] = self.checkpoints[checkpoint]
            else:
                self.checkpoints[checkpoint] = self.states[slot]
        for grant in step.page_table_updates:
            self.table |= {(grant.slot, grant.first + i): page for i, page in enumerate(grant.pages)}
        sampled = []
        for run in step.spans:
            end = run.start + len(run.tokens)
            cells = [(self.table[run.slot, i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(end)]
            for cell, token in zip(cells[run.start :], run.tokens, strict=True):
                self.cache[cell] = self.latest[run.slot] if token == PENDING_TOKEN else token
            held = [self.cache[cell] for cell in cells]
            if self.recurrent and run.start:
                settled, state = self.states[run.slot]
                assert settled <= run.start and state[: run.start] == held[: run.start]
            self.states[run.slot] = end if step.prefill else run.start + 1, held
            sampled += [next_token(held[:n]) for n in range(end if step.prefill else run.start + 1, end + 1)]
            self.latest[run.slot] = sampled[-1]
        return sampled
