"""Everything that the leader does to a sequence's logits before the sampling kernel draws from them.

Each row is processed as if the draft had been accepted up to it, because only then is its token used. A token is
therefore sampled from the same logits with and without a drafter.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tandem.workers.engine.grammar import GrammarCompiler
from tandem.workers.engine.reasoning_budget import BudgetTracker
from tandem.workers.engine.sampler_chain import ChainRunner, Penalise
from tandem.workers.protocol.messages import Request, SamplingParams
from tandem.workers.protocol.step import Step
from tandem.workers.runner.transfers import upload


class LogitsProcessors:
    """One sequence's logit bias, grammar, `min_tokens`, reasoning budget and sampler chain, which apply in that order.

    Only accepted tokens advance their state.
    """

    def __init__(self, request: Request, grammars: GrammarCompiler) -> None:
        self._request, self._matcher = request, grammars.matcher(request)
        self._budget = BudgetTracker(budget, grammars.pieces) if (budget := request.reasoning_budget) else None
        if self._budget:
            self._budget.advance(request.output_tokens)
        self._chain = ChainRunner(request, request.chain, grammars) if request.chain else None

    @classmethod
    def for_request(cls, request: Request, grammars: GrammarCompiler) -> "LogitsProcessors | None":
        needed = request.needs_vocab or request.logit_bias or request.chain or request.min_tokens
        return cls(request, grammars) if needed else None

    def is_due(self, position: int, unread: int) -> bool:
        """Return whether a step must be masked, which takes its sampling out of the CUDA graph.

        Its first row samples after `position`. With it, the steps in flight sample up to `unread` tokens. The engine
        reads a masked step's tokens before it schedules the next, so a budget masks the step before it forces a token.
        """
        if self._matcher or self._chain or self._rows_without_stop(position):
            return True
        return self._budget is not None and self._budget.free_tokens <= unread

    def valid_prefix(self, draft: list[int]) -> list[int]:
        return self._matcher.valid_prefix(draft) if self._matcher else draft

    def apply(self, logits: Tensor, draft: list[int], position: int, penalise: Penalise) -> None:
        """Change the logits in place. They have one row more than the valid `draft` has tokens."""
        request = self._request
        if self._matcher:
            self._matcher.apply_mask(logits, draft)
        if rows := self._rows_without_stop(position):
            stops = [token for token in request.stop_tokens if 0 <= token < logits.shape[1]]
            logits[:rows].index_fill_(1, upload(stops, logits.new_empty(len(stops), dtype=torch.int64)), -torch.inf)
        if self._budget:
            self._budget.apply_mask(logits, draft)
        if self._chain:
            self._chain.apply(logits, draft, position, penalise)

    def advance(self, tokens: list[int]) -> str | None:
        """Accept these tokens. Return an error message if the grammar cannot."""
        if self._budget:
            self._budget.advance(tokens)
        if self._chain:
            self._chain.advance(tokens)
        return self._matcher.advance(tokens) if self._matcher else None

    def _rows_without_stop(self, position: int) -> int:
        return max(len(self._request.prompt) + self._request.min_tokens - 1 - position, 0)


def process_logits(
    step: Step,
    processors: Iterable[LogitsProcessors | None],
    penalise: Callable[[int, int, Tensor, SamplingParams], None],
    logits: Tensor,
) -> None:
    """Process a whole step's logits in place. `processors` has an entry for each span."""
    row = 0
    for span, each in zip(step.spans, processors, strict=True):
        draft, position = span.draft_and_position(step.prefill)
        if each:
            rows = logits[row : row + len(draft) + 1]
            each.apply(rows, draft, position, functools.partial(penalise, span.slot, position))
        row += len(draft) + 1
