"""The samplers that the fused sampling kernel lacks, or cannot run in the order that a request asks for.

Each changes the logits in place, and the kernel then draws from what is left. Probabilities are summed in fixed point,
so a row's result does not depend on the other rows of its step.
"""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.workers.engine.dry import DryPenalty
from tandem.workers.engine.grammar import GrammarCompiler
from tandem.workers.engine.infill_sampler import apply_infill
from tandem.workers.protocol.messages import Request, SamplerChain, SamplingParams
from tandem.workers.runner.transfers import upload

_ONE = 2.0**36  # This is the weight of a row's likeliest token.
_DEEPEST = 64.0  # A token this far below the best has a weight of 0.
_SORTED_AT_ONCE = 1 << 18  # This bounds the memory that the cut-offs take, to about 16 MiB.

Penalise = Callable[[Tensor, SamplingParams], None]
# A cut-off takes each row's logits in descending order, and returns the lowest and the highest logit to keep.
_Cut = Callable[[Tensor], tuple[Tensor, Tensor]]


class ChainRunner:
    """Runs one sequence's `SamplerChain`."""

    def __init__(self, request: Request, chain: SamplerChain, vocabulary: GrammarCompiler) -> None:
        self._request, self._chain, self._pieces = request, chain, vocabulary.pieces
        self._dry = chain.dry and DryPenalty(chain.dry, request.prompt + request.output_tokens, vocabulary.text_of)

    def advance(self, tokens: list[int]) -> None:
        if self._dry:
            self._dry.advance(tokens)

    def apply(self, logits: Tensor, draft: list[int], position: int, penalise: Penalise) -> None:
        """The first row of the logits is that of the token at `position`, and the others are the draft's."""
        chain, settings, width = self._chain, self._chain.settings, logits.shape[1]
        for name in chain.order:
            if name == "penalties":
                penalise(logits, settings)
            elif name == "dry" and self._dry:
                self._dry.apply(logits, draft)
            elif name == "temperature":
                logits.div_(settings.temperature)
            elif name == "min_p":
                logits.masked_fill_(logits < logits.amax(1, keepdim=True) + math.log(settings.min_p), -torch.inf)
            elif name == "top_k":
                width = min(width, settings.top_k)
                _cut(logits, width, lambda ranked: (ranked[:, -1:], ranked[:, :1]))
            elif name == "top_p":
                _cut(logits, width, lambda ranked: _top_p(ranked, settings.top_p))
            elif name == "typ_p":
                _cut(logits, width, lambda ranked: _typical(ranked, chain.typical_p))
            elif name == "xtc":
                _exclude_top_choices(chain, logits, position, self._request.sampling.seed, width)
            elif name == "infill":
                apply_infill(logits, width, self._pieces, self._request.stop_tokens)


def _cut(logits: Tensor, width: int, cut: _Cut) -> None:
    """Mask what a cut-off drops. Only the best `width` tokens of a row are left to choose from."""
    for rows in logits.split(max(1, _SORTED_AT_ONCE // width)):
        lowest, highest = cut(rows.topk(width).values)
        rows.masked_fill_((rows < lowest) | (rows > highest), -torch.inf)


def _weigh(ranked: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far each token lies below the best, and its unnormalised probability as an integer."""
    depths = (ranked[:, :1] - ranked).double().nan_to_num_(0).clamp_(max=_DEEPEST)
    return depths, ((-depths).exp_() * _ONE).long()


def _top_p(ranked: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    sums = _weigh(ranked)[1].cumsum(1).double()
    return ranked.gather(1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True)), ranked[:, :1]


def _typical(ranked: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """Keep the tokens whose surprisal is nearest to the entropy, until they have more than this probability."""
    depths, weights = _weigh(ranked)
    total = weights.sum(1, keepdim=True).double()
    mean_depth = (depths * weights).long().sum(1, keepdim=True) / total
    order = (depths - mean_depth).abs_().masked_fill_(weights == 0, torch.inf).argsort(dim=1, stable=True)
    weights, logits = weights.gather(1, order), ranked.gather(1, order)
    dropped = weights.cumsum(1) - weights > mass * total
    lowest, highest = logits.masked_fill(dropped, torch.inf), logits.masked_fill(dropped, -torch.inf)
    return lowest.amin(1, keepdim=True), highest.amax(1, keepdim=True)


def _exclude_top_choices(chain: SamplerChain, logits: Tensor, position: int, seed: int, width: int) -> None:
    """XTC drops all tokens that reach the threshold, but for the least likely of them.

    Whether it acts depends only on the seed and the position, as the draw itself does.
    """
    chances = [random.Random(f"{seed} {position + row}").random() for row in range(len(logits))]
    if rows := [row for row, chance in enumerate(chances) if chance < chain.xtc_probability]:
        at = upload(rows, logits.new_empty(len(rows), dtype=torch.int64))
        chosen = logits[at]
        _cut(chosen, width, lambda ranked: _xtc(ranked, chain.xtc_threshold))
        logits[at] = chosen


def _xtc(ranked: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    weights = _weigh(ranked)[1]
    likely = (weights >= threshold * weights.sum(1, keepdim=True).double()) & (ranked > -torch.inf)
    return ranked[:, -1:], ranked.gather(1, (likely.sum(1, keepdim=True) - 1).clamp_(min=0))
