"""One forward pass, as the leader describes it to every rank."""

from msgspec import Struct

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.messages import SamplingParams

# Stands for the token last sampled for a slot, which may not have reached the host yet.
PENDING_TOKEN = -1

_MOST_VERIFIED_ROWS = 256


class TokenSpan(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence."""

    slot: int
    start: int
    tokens: list[int]


class NewSequence(Struct, frozen=True, array_like=True):
    """A slot has a new sequence."""

    slot: int
    prompt_length: int
    sampling: SamplingParams
    known: list[int] = []  # its first tokens, where they are in the cache already and so in no run
    # Only a drafter is told these, since a draft model has a prefix cache of its own.
    cache_salt: str = ""
    cache_prompt: bool = True


class PageTableUpdate(Struct, frozen=True, array_like=True):
    """A slot's page table changes from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


class SnapshotCopy(Struct, frozen=True, array_like=True):
    """What a slot keeps outside the pages is saved as a checkpoint, or restored from one."""

    slot: int
    checkpoint: int
    restore: bool


class Step(Struct, frozen=True, array_like=True, tag=True):
    """A prefill step samples after each run; a decode step samples after each token. Copies come first, in order."""

    prefill: bool
    spans: list[TokenSpan]
    new_sequences: list[NewSequence] = []
    page_table_updates: list[PageTableUpdate] = []
    logprobs: int | None = None
    copies: list[SnapshotCopy] = []
    steered: bool = False  # a grammar or a bias changes some rows' logits


class DraftRequest(Struct, frozen=True, array_like=True, tag=True):
    """Drafts that are wanted for the next step."""

    last_tokens: list[TokenSpan]  # each sequence's newest token, which no step has run yet
    lengths: dict[int, int]  # by slot, the most tokens to follow it
    page_table_updates: list[PageTableUpdate] = []  # that step's, so far: they cover the drafts' positions


def max_decode_tokens(limits: EngineConfig) -> int:
    """Drafts are shortened to keep a step within this."""
    return min(limits.parallel * (1 + limits.draft_max), max(_MOST_VERIFIED_ROWS, 2 * limits.parallel))


def max_step_tokens(limits: EngineConfig) -> int:
    return max(limits.prefill_chunk, max_decode_tokens(limits))
