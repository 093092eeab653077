"""Turns the final hidden states of a prefill step into the prompt's log-probabilities, or into a pooled sum."""

import torch
from torch import Tensor

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import PromptRead, max_decode_tokens
from tandem.workers.runner.transfers import upload

_MAX_ROWS = 32  # More rows at once make the LM head's matmul no faster per row.


def scored_rows(config: EngineConfig, hidden_size: int, vocabulary_size: int) -> int:
    """Return how many rows are scored at once. They need three float32 copies of their logits, in planned memory.

    That is either the LM head's scratch, or the room of two sublayers' outputs, which are free after the last layer.
    """
    in_outputs = 2 * config.prefill_chunk * hidden_size // (3 * vocabulary_size)
    return min(max(max_decode_tokens(config), in_outputs), _MAX_ROWS)


def read_prompt(model: Model, config: EngineConfig, read: PromptRead, hidden: Tensor) -> Tensor:
    """Every rank of the last tier must call this, but only the first rank's result is filled in.

    Without targets, it is the sum of the rows. With them, it has a row for each: its log-probability, its rank, the
    ids of the top tokens, and their log-probabilities. A token id is exact in float32.
    """
    hidden = hidden[read.first_row : read.first_row + read.count]
    if read.targets is None:
        return hidden.sum(0, dtype=torch.float32)
    top, rows = min(read.top, model.vocabulary_size), scored_rows(config, model.hidden_size, model.vocabulary_size)
    targets = upload(read.targets, hidden.new_empty(read.count, dtype=torch.int64))
    result = hidden.new_empty(read.count, 2 + 2 * top, dtype=torch.float32)
    for block, wanted, into in zip(hidden.split(rows), targets.split(rows), result.split(rows), strict=True):
        _score(model, block, wanted, top, into)
        HEARTBEAT.mark(read.count)
    return result


def _score(model: Model, hidden: Tensor, targets: Tensor, top: int, into: Tensor) -> None:
    logits = model.logits(hidden)
    if not model.collectives.is_first_rank:
        return
    logprobs = logits.log_softmax(1)
    chosen, best = logprobs.gather(1, targets[:, None]), logprobs.topk(top)
    rank = logits.copy_(logprobs).gt_(chosen).sum(1, keepdim=True) + 1
    torch.cat([chosen, rank, best.indices.float(), best.values], 1, out=into)
