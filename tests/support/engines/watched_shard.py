"""Real shards that patch their own process. They log calls to the file that the variable `NOTES` names."""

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
    """The custom all-reduce always wins its timing, which it might not do between ranks on one GPU."""

    wins = True

    def __init__(self, *arguments):
        from tandem.workers.distributed import custom_all_reduce

        super().__init__(*arguments)
        custom_all_reduce.microseconds = lambda group, timer, reduce, _: (reduce.__name__ == "trial") != self.wins
        _note_widths(custom_all_reduce.CustomAllReduce, "__call__", "summed")


class NcclShard(MailboxShard):
    wins = False


class OverlappingShard(Shard):
    """Sums every long prefill in three blocks, whatever a timing would say."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._collectives.choose_overlap = lambda *_: None
        self._collectives.num_blocks = 3
        all_reduce_blocks = self._collectives.all_reduce_blocks

        def noted(blocks):
            for block in blocks:
                with open(os.environ[NOTES], "a") as notes:
                    print("block", len(block), file=notes)
                yield block

        self._collectives.all_reduce_blocks = lambda blocks: all_reduce_blocks(noted(blocks))


class KnownTextShard(Shard):
    """A shard whose n-gram lookup drafts from the texts in `KNOWN`, with a mistake at every 13th position."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        texts = json.loads(os.environ[KNOWN])

        def draft(last, count):
            at, (token,) = last.start, last.tokens
            text = next((each for each in texts if each[at : at + 1] == [token]), [])
            return [each if i % 13 else 0 for i, each in enumerate(text[at + 1 : at + 1 + count], at + 1)]

        NgramDrafter.propose = lambda _, request: {
            span.slot: draft(span, request.lengths[span.slot]) for span in request.last_tokens
        }
