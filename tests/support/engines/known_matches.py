"""A real shard whose n-gram matches know the texts in the variable `TEXTS`, since random weights repeat nothing."""

import itertools
import json
import os

from tandem.workers.actors.shard import Shard
from tandem.workers.drafters.base import common_prefix_length
from tandem.workers.speculative import speculator
from tandem.workers.speculative.adaptive_length import AdaptiveLengthPolicy

TEXTS = "KNOWN_MATCHES_TEXTS"
MISTAKES = {100, 105, 111, 130, 175, 262, 330}  # The match is wrong at these positions.
UNMATCHED = {*range(180, 186), *range(265, 305)}  # The drafter has to draft from these.


class KnownMatch:
    def __init__(self, tokens):
        text = next((each for each in json.loads(os.environ[TEXTS]) if each[: len(tokens)] == tokens), [])
        self.text, self.length = [token ^ (at in MISTAKES) for at, token in enumerate(text)], len(tokens)

    @property
    def distance(self):
        return self.length < len(self.text) and self.length not in UNMATCHED

    def append(self, tokens):
        predicted = common_prefix_length(self.continuation(len(tokens)), tokens) if self.distance else None
        self.length += len(tokens)
        return predicted

    def continuation(self, count):
        return self.text[self.length : self.length + count]


class KnownMatchShard(Shard):
    """Its policy sees every step take the same time, so it prefers long drafts on any machine."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        speculator.LongMatch = KnownMatch
        speculator.AdaptiveLengthPolicy = lambda config: AdaptiveLengthPolicy(config, itertools.count().__next__)
