"""Real shards, altered from inside their processes. What they note goes to the file that `NOTES` names."""

import json
import os

from tandem.workers.actors.shard import Shard
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.drafters.ngram import NgramDrafter

NOTES, KNOWN = "WATCHED_SHARD_NOTES", "WATCHED_SHARD_KNOWN"


def _note_widths(owner, method, word):
    original = getattr(owner, method)

    def noting(self, tensor):
        with open(os.environ[NOTES], "a") as notes:
            print(word, tensor.shape[1], file=notes)
        return original(self, tensor)

    setattr(owner, method, noting)


class WatchedShard(Shard):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        _note_widths(Collectives, "_gather", "gathered")


class MailboxShard(Shard):
    """The low-latency all-reduce wins its timing, which between ranks on one card it might not."""

    wins = True

    def __init__(self, *arguments):
        from tandem.workers.distributed import custom_all_reduce as small_sums

        super().__init__(*arguments)
        small_sums.microseconds = lambda council, stopwatch, add, term: (add.__name__ == "on_trial") != self.wins
        _note_widths(small_sums.CustomAllReduce, "__call__", "summed")


class NcclShard(MailboxShard):
    wins = False


class KnowingShard(Shard):
    """Its n-gram lookup drafts from the texts in `KNOWN`, with a mistake at every 13th position."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        texts = json.loads(os.environ[KNOWN])

        def draft(anchor, count):
            at, (token,) = anchor.start, anchor.tokens
            text = next((each for each in texts if each[at : at + 1] == [token]), [])
            return [each if i % 13 else 0 for i, each in enumerate(text[at + 1 : at + 1 + count], at + 1)]

        NgramDrafter.propose = lambda _, ask: {run.slot: draft(run, ask.lengths[run.slot]) for run in ask.last_tokens}
