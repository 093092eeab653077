"""How large a cache to plan for."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tandem.placement.memory.accounting import round_up
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused

CPU_CTX_SIZE = 8192  # host memory has other uses
LEAST_DEFAULT_CTX_SIZE = 256  # a smaller cache serves nobody, so it has to be asked for
MOST_TOKENS = 1 << 30


@dataclass(frozen=True)
class Context:
    """A plan takes the most that fits between `least` and `most` tokens, which are whole pages."""

    least: int
    most: int
    page_tokens: int
    max_positions: int  # the longest sequence allowed, if the cache is that large

    def largest(self, fits: Callable[[int], bool]) -> int:
        """The most tokens that fit, in whole pages; 0 if not one page does."""
        sizes = range(self.page_tokens, MOST_TOKENS + 1, self.page_tokens)
        return bisect_left(sizes, True, key=lambda size: not fits(size)) * self.page_tokens


def wanted_context(
    target: Footprint, draft: Footprint | None, kind: Literal["cpu", "cuda"], wishes: PlanOptions
) -> Context:
    ctx_size, max_model_len = wishes.ctx_size, wishes.max_model_len
    for flag, tokens in (("--ctx-size", ctx_size), ("--max-model-len", max_model_len)):
        if tokens is not None and not 0 < tokens <= MOST_TOKENS:
            raise PlanRefused(f"{flag} must be from 1 to {MOST_TOKENS} tokens, not {tokens}.")
    longest = max_model_len or target.max_positions
    if longest > target.max_positions:
        raise PlanRefused(f"--max-model-len {longest} is beyond the model's limit of {target.max_positions} tokens.")

    page = math.lcm(target.page_tokens, draft.page_tokens if draft else 1)
    if ctx_size is not None:
        least = most = ctx_size
        if max_model_len is not None and max_model_len > round_up(ctx_size, page):
            raise PlanRefused(f"--max-model-len {max_model_len} needs a --ctx-size at least as large, not {ctx_size}.")
    else:
        most = wishes.engine_config.parallel * round_up(longest, page)
        if kind == "cpu":
            most = min(most, max(CPU_CTX_SIZE, max_model_len or 0))
        least = max_model_len or min(LEAST_DEFAULT_CTX_SIZE, most)
    return Context(round_up(least, page), round_up(most, page), page, longest)
