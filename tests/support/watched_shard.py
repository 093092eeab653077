"""A real shard that notes what passes between the ranks, in the file that `NOTES` names."""

import os

from tandem.workers.collectives import Collectives
from tandem.workers.shard import Shard

NOTES = "WATCHED_SHARD_NOTES"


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
        from tandem.workers import small_sums

        super().__init__(*arguments)
        small_sums.microseconds = lambda council, stopwatch, add, term: (add.__name__ == "on_trial") != self.wins
        _note_widths(small_sums.SmallSums, "__call__", "summed")


class NcclShard(MailboxShard):
    wins = False
