"""The range of context sizes that a plan may choose from."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tandem.placement.memory.accounting import round_up
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused

CPU_CTX_SIZE = 8192  # This default is modest, since host memory has other uses.
MIN_DEFAULT_CTX_SIZE = 256  # A smaller KV cache is of little use, so the user has to ask for it.
MAX_TOKENS = 1 << 30
FIT_CTX_SIZE = 4096  # This is the default of --fit-ctx.


@dataclass(frozen=True)
class ContextRange:
    """A plan takes the largest context that fits between `min_size` and `max_size` tokens, which are whole pages."""

    min_size: int
    max_size: int
    page_tokens: int
    max_positions: int  # A sequence may be this long, if the KV cache is that large.
    fit_size: int = FIT_CTX_SIZE  # Experts move to host memory if the default context would be smaller than this.

    def largest(self, fits: Callable[[int], bool]) -> int:
        """Return the most tokens that fit, in whole pages, or 0 if not even one page does."""
        sizes = range(self.page_tokens, MAX_TOKENS + 1, self.page_tokens)
        return bisect_left(sizes, True, key=lambda size: not fits(size)) * self.page_tokens


def context_range(
    target: Footprint, draft: Footprint | None, kind: Literal["cpu", "cuda"], options: PlanOptions
) -> ContextRange:
    ctx_size, max_model_len = options.ctx_size, options.max_model_len
    for flag, tokens in (("--ctx-size", ctx_size), ("--max-model-len", max_model_len)):
        if tokens is not None and not 0 < tokens <= MAX_TOKENS:
            raise PlanRefused(f"{flag} must be from 1 to {MAX_TOKENS} tokens, not {tokens}.")
    longest = max_model_len or target.max_positions
    if longest > target.max_positions:
        raise PlanRefused(f"--max-model-len {longest} is beyond the model's limit of {target.max_positions} tokens.")

    page = math.lcm(target.page_tokens, draft.page_tokens if draft else 1)
    if ctx_size is not None:
        min_size = max_size = ctx_size
        if max_model_len is not None and max_model_len > round_up(ctx_size, page):
            raise PlanRefused(f"--max-model-len {max_model_len} needs a --ctx-size at least as large, not {ctx_size}.")
    else:
        max_size = options.engine_config.parallel * round_up(longest, page)
        if kind == "cpu":
            max_size = min(max_size, max(CPU_CTX_SIZE, max_model_len or 0))
        min_size = max_model_len or min(MIN_DEFAULT_CTX_SIZE, max_size)
    fit_size = round_up(options.fit_ctx or FIT_CTX_SIZE, page)
    return ContextRange(round_up(min_size, page), round_up(max_size, page), page, longest, fit_size)
