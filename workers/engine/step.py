"""One forward pass, as the leader describes it to every rank."""

from msgspec import Struct

from tandem.placement.plan import Limits
from tandem.workers.messages import Sampling

# Stands for the token last sampled for a slot, which may not have reached the host yet.
LATEST = -1

_MOST_VERIFIED_ROWS = 256


class Run(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence."""

    slot: int
    start: int
    tokens: list[int]


class Arrival(Struct, frozen=True, array_like=True):
    """A slot has a new sequence."""

    slot: int
    prompt_length: int
    sampling: Sampling
    known: list[int] = []  # its first tokens, where they are in the cache already and so in no run
    # Only a drafter is told these, since a draft model has a prefix cache of its own.
    cache_salt: str = ""
    cache_prompt: bool = True


class Grant(Struct, frozen=True, array_like=True):
    """A slot's page table changes from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


class Copy(Struct, frozen=True, array_like=True):
    """What a slot keeps outside the pages is saved as a checkpoint, or restored from one."""

    slot: int
    checkpoint: int
    restore: bool


class Step(Struct, frozen=True, array_like=True, tag=True):
    """A prefill step samples after each run; a decode step samples after each token. Copies come first, in order."""

    prefill: bool
    runs: list[Run]
    arrivals: list[Arrival] = []
    grants: list[Grant] = []
    logprobs: int | None = None
    copies: list[Copy] = []
    steered: bool = False  # a grammar or a bias changes some rows' logits


class Ask(Struct, frozen=True, array_like=True, tag=True):
    """Drafts that are wanted for the next step."""

    anchors: list[Run]  # each sequence's newest token, which no step has run yet
    counts: dict[int, int]  # by slot, the most tokens to follow it
    grants: list[Grant] = []  # that step's, so far: they cover the drafts' positions


def most_decode_rows(limits: Limits) -> int:
    """Drafts are shortened to keep a step within this."""
    return min(limits.parallel * (1 + limits.draft_max), max(_MOST_VERIFIED_ROWS, 2 * limits.parallel))


def most_rows(limits: Limits) -> int:
    return max(limits.prefill_chunk, most_decode_rows(limits))
