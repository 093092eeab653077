"""The reasoning budget, which ends a thought that has grown too long by forcing its closing tokens.

Like the output parser, it works on text, so the two agree whichever tokens spell a tag.
"""

import codecs
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tandem.workers.protocol.messages import ReasoningBudget

_MAX_CHARACTER_BYTES = 4


class _State(NamedTuple):
    # A thought can begin only before the answer does. A start tag inside the answer is plain text.
    phase: Literal["before", "thinking", "answer"]
    text: bytes = b""  # This is the end of the output, which may hold a part of a tag or of a character.
    used: int = 0  # All thoughts so far have this many tokens.
    forced: int = 0  # This many closing tokens have been forced.


class BudgetTracker:
    """Follows one sequence's reasoning. Its state depends only on the output, so a resumed request has it too."""

    def __init__(self, budget: ReasoningBudget, pieces: Sequence[bytes]) -> None:
        self._budget, self._pieces = budget, pieces
        self._kept_bytes = max(_MAX_CHARACTER_BYTES, len(budget.end_tag), len(budget.call_tag))
        self._end_tag_starts = tuple(budget.end_tag[:length] for length in range(2, len(budget.end_tag)))
        self._state = _State("thinking" if budget.starts_open else "before")

    @property
    def free_tokens(self) -> float:
        """At least this many more tokens will be sampled before one is forced."""
        state = self._state
        if state.phase == "answer":
            return math.inf
        return max(self._budget.tokens - state.used, 0) + (state.phase == "before")

    def advance(self, tokens: list[int]) -> None:
        self._state = functools.reduce(self._after, tokens, self._state)

    def apply_mask(self, logits: Tensor, draft: list[int]) -> None:
        """Leave only the forced token in each row that has one. There is a row more than `draft` has tokens."""
        state = self._state
        for row in range(len(draft) + 1):
            state = self._after(state, draft[row - 1]) if row else state
            if self._is_forcing(state):
                logits[row].fill_(-torch.inf)[self._budget.closing[state.forced]].fill_(0)

    def _is_forcing(self, state: _State) -> bool:
        if state.phase != "thinking" or state.used < self._budget.tokens:
            return False
        # The model may finish a character, or an end tag of several tokens.
        in_character = codecs.utf_8_decode(state.text, "ignore", False)[1] < len(state.text)
        return bool(state.forced) or not (in_character or state.text.endswith(self._end_tag_starts))

    def _after(self, state: _State, token: int) -> _State:
        if state.phase == "answer":
            return state
        budget, forcing = self._budget, self._is_forcing(state)
        thinking, text = state.phase == "thinking", state.text + self._pieces[token]
        used, forced = state.used + thinking, (state.forced + forcing) % len(budget.closing)
        while True:
            text = text if thinking else text.lstrip()
            if budget.end_tag in text if thinking else text.startswith(budget.end_tag):
                thinking, text, forced = False, text.partition(budget.end_tag)[2], 0
            elif thinking:
                if budget.call_tag and budget.call_tag in text and not forcing:
                    return _State("answer")
                return _State("thinking", text[-self._kept_bytes :], used, forced)
            elif text.startswith(budget.start_tag):
                thinking, text = True, text.removeprefix(budget.start_tag)
            elif budget.start_tag.startswith(text) or budget.end_tag.startswith(text):
                return _State("before", text, used)
            else:
                return _State("answer")
