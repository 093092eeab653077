"""Tests of n-gram drafting."""

import random
from array import array

import pytest

from tandem.workers.drafters.ngram import LongMatch, NgramDrafter, NgramIndex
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


@pytest.mark.parametrize("size", [2, 5, 12])
@pytest.mark.parametrize("prompt_length", [0, 1, 12, 255, 256, 600])
def test_the_index_finds_what_a_scan_finds(size, prompt_length):
    choose, text = random.Random(size), []
    while len(text) < 700:
        start = choose.randrange(len(text) + 1)
        text += [choose.choice([0, 1, 256, 248_319]), *text[start : start + choose.randrange(20)]]
    tokens = array("i", text[:prompt_length])
    index = NgramIndex(tokens, size)
    while (length := len(tokens)) < len(text):
        ends = [end for end in range(size, length) if tokens[end - size : end] == tokens[-size:]]
        assert index.distance() == (length - ends[-1] if ends else 0)
        tokens.extend(text[length : length + choose.randint(1, 6)])


def test_a_long_match_starts_after_twelve_tokens_and_resumes_after_an_edit():
    match = LongMatch(range(150_000))
    assert match.append(list(range(500, 511))) is None and not match.distance
    assert match.append([511]) is None and match.continuation(32) == list(range(512, 544))
    assert match.append([512, 513]) == 2
    assert match.append([514, 7]) == 1 and not match.distance
    assert match.append(list(range(516, 528))) is None and match.continuation(2) == [528, 529]
