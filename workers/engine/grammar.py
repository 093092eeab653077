"""Structured output and logit bias, both of which the leader applies to the logits before sampling.

The logits after each draft token are masked as if the draft had been accepted up to there, because only then is the
sampled token used. Each token is therefore sampled under the same mask with and without a drafter.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from tandem.workers.protocol.messages import GrammarVocab, Request
from tandem.workers.runner.transfers import upload


class GrammarCompiler:
    """Holds the vocabulary, and makes a matcher for each request that needs one."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._vocab = GrammarVocab([], [])
        self.pieces: list[bytes] = []  # This is the text that each token adds to the output.

    def set_vocab(self, vocab: GrammarVocab) -> None:
        size = self._vocabulary_size
        self._vocab, self.pieces = vocab, (vocab.pieces + [b""] * size)[:size]
        vars(self).pop("_tokenizer", None)

    def text_of(self, token: int) -> bytes:
        """Return a token's text, even if it is a control token."""
        return self.pieces[token] or self._vocab.added.get(token, b"")

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer | None:
        """llguidance's form of the vocabulary. Making it stalls the engine, so only a grammar may cause that."""
        pieces = list(self.pieces)
        if not (ends := [token for token in self._vocab.ends if token < len(pieces)]):
            return None
        special = sorted({*ends, *(token for token, piece in enumerate(pieces) if not piece)})
        for token in special:
            pieces[token] = b"<[%d]>" % token
        tokenizer = _Tokenizer(tokens=pieces, special_token_ids=special, eos_token_id=ends[0], bos_token_id=None)
        return LLTokenizer(TokenizerWrapper(tokenizer), eos_token=ends)

    def validate(self, request: Request) -> str | None:
        """Return an error message if the request's grammar, reasoning budget or logit bias cannot be applied."""
        if request.grammar is not None and self._tokenizer is None:
            return "a grammar needs a vocabulary with an end token"
        if request.needs_vocab and not self.pieces:
            return "a reasoning budget and some samplers need a vocabulary"
        if (budget := request.reasoning_budget) and max(budget.closing) >= self._vocabulary_size:
            return "the tokens that close the reasoning are not in the model's vocabulary"
        if not all(0 <= token < self._vocabulary_size for token in request.logit_bias):
            return f"biased token ids run from 0 to {self._vocabulary_size - 1}"
        return None

    def matcher(self, request: Request) -> "GrammarMatcher | None":
        if request.grammar is not None:
            return GrammarMatcher(request, self._tokenizer)
        return GrammarMatcher(request, None) if request.logit_bias else None


class _Tokenizer(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """Return nothing. llguidance encodes text only for grammars that force tokens, which ours never do."""
        return []


class GrammarMatcher:
    """One sequence's grammar state and logit bias. Only accepted tokens advance the state."""

    def __init__(self, request: Request, tokenizer: LLTokenizer | None) -> None:
        self._request, self._tokenizer = request, tokenizer

    @functools.cached_property
    def _matcher(self) -> LLMatcher | None:
        """llguidance's matcher. It is made on first use, so that a waiting request costs nothing."""
        if self._request.grammar is None:
            return None
        matcher = _compile(self._tokenizer, self._request.grammar).deep_copy()
        matcher.consume_tokens(self._request.output_tokens)
        return matcher

    def valid_prefix(self, draft: list[int]) -> list[int]:
        """Return the draft up to its first stop token, or the first token that the grammar rejects."""
        if self._matcher is None:
            return draft
        stops = self._request.stop_tokens
        draft = draft[: next((index for index, token in enumerate(draft) if token in stops), len(draft))]
        return draft[: self._matcher.validate_tokens(draft)]

    def apply_mask(self, logits: Tensor, draft: list[int]) -> None:
        """Add the bias and mask the logits in place. They have one row more than the valid `draft` has tokens."""
        if bias := self._request.logit_bias:
            tokens = upload(list(bias), logits.new_empty(len(bias), dtype=torch.int64))
            logits[:, tokens] += upload(list(bias.values()), logits.new_empty(len(bias)))
        if (matcher := self._matcher) is None:
            return
        mask_bytes = (logits.shape[1] + 7) // 8
        masks = bytearray(matcher.compute_bitmask()[:mask_bytes])
        for token in draft:
            matcher.consume_token(token)
            masks += matcher.compute_bitmask()[:mask_bytes]
        matcher.rollback(len(draft))
        packed = upload(np.frombuffer(masks, np.uint8), logits.new_empty(len(masks), dtype=torch.uint8))
        bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits.masked_fill_(bits.view(len(logits), -1)[:, : logits.shape[1]] == 0, -torch.inf)

    def advance(self, tokens: list[int]) -> str | None:
        """Advance the state. Return an error message if that fails, as when the grammar exceeds llguidance's limits."""
        if (matcher := self._matcher) is None:
            return None
        matcher.consume_tokens([token for token in tokens if token not in self._request.stop_tokens])
        cause = matcher.get_error().partition("\n")[0]
        return f"the grammar cannot be followed: {cause}" if matcher.is_error() else None


@functools.lru_cache(maxsize=8)
def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
