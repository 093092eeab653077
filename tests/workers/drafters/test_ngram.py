"""Tests of n-gram drafting."""

import pytest

from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import DraftRequest, NewSequence


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1], []),
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 7, 7, 7, 7, 7, 2, 3, 8, 1, 2, 3], [7, 7, 7, 7, 7]),  # The longer match wins over the later one.
        ([1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 1]),
        ([256, 512, 0, 9, 1, 2], []),  # The bytes of (1, 2) occur across token boundaries.
    ],
)
def test_the_draft_continues_the_longest_earlier_match(tokens, draft):
    drafter = NgramDrafter()
    drafter.add_sequence(NewSequence(0, 1, SamplingParams()))
    drafter.append_tokens(0, tokens)
    assert drafter.propose(DraftRequest([], {0: 5})) == {0: draft}
