"""Holds a sequence to its grammar and adds its logit bias. Only the leader knows of either.

Each verified row is masked as if the draft before it had been accepted, which is the only case in which its token is
used. So a draw meets the same mask with and without a drafter.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from tandem.workers.protocol.messages import GrammarVocab, Request
from tandem.workers.protocol.step import Step
from tandem.workers.runner.transfers import upload


class GrammarCompiler:
    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._tokenizer: LLTokenizer | None = None

    def set_vocab(self, lexicon: GrammarVocab) -> None:
        size = self._vocabulary_size
        pieces = (lexicon.pieces + [b""] * size)[:size]
        if ends := [token for token in lexicon.ends if token < size]:
            silent = sorted({*ends, *(token for token, piece in enumerate(pieces) if not piece)})
            for token in silent:
                pieces[token] = b"<[%d]>" % token
            described = _Tokens(tokens=pieces, special_token_ids=silent, eos_token_id=ends[0], bos_token_id=None)
            self._tokenizer = LLTokenizer(TokenizerWrapper(described), eos_token=ends)

    def fault(self, request: Request) -> str | None:
        if request.grammar is not None and self._tokenizer is None:
            return "a grammar needs a lexicon with an end token"
        if not all(0 <= token < self._vocabulary_size for token in request.logit_bias):
            return f"biased token ids run from 0 to {self._vocabulary_size - 1}"
        return None

    def matcher(self, request: Request) -> "GrammarMatcher | None":
        return GrammarMatcher(request, self._tokenizer) if request.grammar is not None or request.logit_bias else None


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes text only for grammars that force tokens."""
        return []


class GrammarMatcher:
    """One sequence's place in its grammar, which moves only with the tokens that are sent."""

    def __init__(self, request: Request, tokenizer: LLTokenizer | None) -> None:
        self._request, self._tokenizer = request, tokenizer

    @functools.cached_property
    def _matcher(self) -> LLMatcher | None:
        """Made on first use, so that a queued request costs nothing."""
        if self._request.grammar is None:
            return None
        matcher = _compiled(self._tokenizer, self._request.grammar).deep_copy()
        matcher.consume_tokens(self._request.output_tokens)
        return matcher

    def cut(self, draft: list[int]) -> list[int]:
        """Before the first token that the grammar refuses, or that would end the sequence."""
        if self._matcher is None:
            return draft
        ends = self._request.stop_tokens
        draft = draft[: next((index for index, token in enumerate(draft) if token in ends), len(draft))]
        return draft[: self._matcher.validate_tokens(draft)]

    def apply_mask(self, logits: Tensor, draft: list[int]) -> None:
        """`logits` has a row for the next token, and one to follow each token of a draft that has been cut."""
        if bias := self._request.logit_bias:
            tokens = upload(list(bias), logits.new_empty(len(bias), dtype=torch.int64))
            logits[:, tokens] += upload(list(bias.values()), logits.new_empty(len(bias)))
        if (matcher := self._matcher) is None:
            return
        width = (logits.shape[1] + 7) // 8
        masks = bytearray(matcher.compute_bitmask()[:width])
        for token in draft:
            matcher.consume_token(token)
            masks += matcher.compute_bitmask()[:width]
        matcher.rollback(len(draft))
        packed = upload(np.frombuffer(masks, np.uint8), logits.new_empty(len(masks), dtype=torch.uint8))
        bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits.masked_fill_(bits.view(len(logits), -1)[:, : logits.shape[1]] == 0, -torch.inf)

    def advance(self, tokens: list[int]) -> str | None:
        """Returns what went wrong, such as a grammar that has outgrown llguidance's limits."""
        if (matcher := self._matcher) is None:
            return None
        matcher.consume_tokens([token for token in tokens if token not in self._request.stop_tokens])
        cause = matcher.get_error().partition("\n")[0]
        return f"the grammar cannot be followed: {cause}" if matcher.is_error() else None


def steer(step: Step, guides: Sequence[GrammarMatcher | None], logits: Tensor) -> None:
    """A whole step's logits, in place. Each run has a guide or none."""
    row = 0
    for run, guide in zip(step.spans, guides, strict=True):
        draft = [] if step.prefill else run.tokens[1:]
        if guide:
            guide.apply_mask(logits[row : row + len(draft) + 1], draft)
        row += len(draft) + 1


@functools.lru_cache(maxsize=8)
def _compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
