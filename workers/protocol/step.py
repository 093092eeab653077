"""The messages in which the leader describes a forward pass to the other ranks and to the drafter.

A slot is the index of a running sequence in the per-sequence tensors, such as the page table.
"""

from itertools import pairwise
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.images import SpanImages
from tandem.workers.protocol.messages import SamplingParams

# The device replaces this placeholder with the slot's last sampled token, which the host may not have read yet.
PENDING_TOKEN = -1

_MAX_VERIFIED_TOKENS = 256


class TokenSpan(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence, from position `start` on."""

    slot: int
    start: int
    tokens: list[int]
    images: SpanImages | None = None  # A prefill span has this from its prompt's first image on.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def draft_and_position(self, prefill: bool) -> tuple[list[int], int]:
        """Return the span's draft, and the position after which its first token is sampled."""
        return ([], self.end - 1) if prefill else (self.tokens[1:], self.start)


class NewSequence(Struct, frozen=True, array_like=True):
    """A sequence that has just been given a slot."""

    slot: int
    prompt_length: int
    sampling: SamplingParams
    cached_tokens: list[int] = []  # No span holds these prefix cache hits, but penalties must count them.
    # Only a drafter is sent these two, because a draft model has its own prefix cache.
    cache_salt: str = ""
    cache_prompt: bool = True


class PageTableUpdate(Struct, frozen=True, array_like=True):
    """New entries for a slot's page table, from index `first` on."""

    slot: int
    first: int
    pages: list[int]


class SnapshotCopy(Struct, frozen=True, array_like=True):
    """An order to save a slot's recurrent and sliding-window state in a snapshot, or to restore it from one."""

    slot: int
    snapshot: int
    restore: bool


TransferKind = Literal["store", "store_async", "load", "write", "read", "flush"]


class Transfer(Struct, frozen=True, array_like=True):
    """An order to move pages between the device and `slots` of host RAM, or between those slots and the disk.

    `store` and `load` copy `pages` from and to the device. `store_async` may run until pages are next allocated.
    `write` and `read` name their files by `hashes`. `flush` waits for all writes, and marks `hashes` as used.
    """

    kind: TransferKind
    slots: list[int]
    pages: list[int] = []
    hashes: list[bytes] = []
    snapshots: bool = False  # The slots are those of state snapshots.


class PromptRead(Struct, frozen=True, array_like=True):
    """An order to score `targets` from some rows of a prefill step's final hidden states, or else to sum those rows."""

    first_row: int
    count: int
    targets: list[int] | None
    top: int  # Each score comes with this many top tokens.


class Cut(Struct, frozen=True, array_like=True):
    """A position inside a prefill step's only span. The tokens before it run apart, and then the copies are made."""

    position: int
    snapshot_copies: list[SnapshotCopy]


class Step(Struct, frozen=True, array_like=True, tag=True):
    """One forward pass. The snapshot copies and then the transfers run before it, in order.

    A prefill step samples after the last token of each span. A decode step samples after every token, and each of
    its spans holds the last accepted token followed by a draft, which may be empty.
    """

    prefill: bool
    spans: list[TokenSpan]
    new_sequences: list[NewSequence] = []
    page_table_updates: list[PageTableUpdate] = []
    logprobs: int | None = None  # This is the largest number of top tokens that any of its requests wants.
    snapshot_copies: list[SnapshotCopy] = []
    masked: bool = False  # The leader changes some of the logits, as for a grammar or a logit bias.
    pausable: bool = False  # After each sublayer of this prefill, a rank obeys the leader's messages until `Resume`.
    transfers: list[Transfer] = []
    answered: bool = False  # It has no tokens, and each rank replies with which of the files that it read were intact.
    reads: list[PromptRead] = []
    cuts: list[Cut] = []

    @property
    def num_tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    def parts(self) -> list[tuple["Step", slice]]:
        """Return steps without cuts that leave the same KV cache and snapshots, each with its rows of this step."""
        if not self.cuts:
            return [(self, slice(None))]
        (span,) = self.spans
        edges = [0, *(cut.position - span.start for cut in self.cuts), len(span.tokens)]
        steps = [replace(self, cuts=[]), *(Step(True, [], snapshot_copies=cut.snapshot_copies) for cut in self.cuts)]
        return [
            (replace(step, spans=[TokenSpan(span.slot, span.start + start, span.tokens[start:end])]), slice(start, end))
            for step, (start, end) in zip(steps, pairwise(edges), strict=True)
        ]


class Resume(Struct, frozen=True, array_like=True, tag=True):
    """An order to run the next sublayer of a paused prefill step."""


class DraftRequest(Struct, frozen=True, array_like=True, tag=True):
    """A request for the drafts that the next step will verify."""

    last_tokens: list[TokenSpan]  # Each holds a sequence's last accepted token, which the target has not run yet.
    lengths: dict[int, int]  # This maps each slot to its maximum draft length.
    page_table_updates: list[PageTableUpdate] = []  # These cover the drafts' positions. The next step repeats them.


def max_span_tokens(config: EngineConfig) -> int:
    """Return the token limit of a decode span. A span is long if it has more than `1 + draft_max` tokens."""
    return 1 + max(config.draft_max, config.lookup_max)


def rollback_tokens(config: EngineConfig) -> int:
    """Return how far a snapshot may lie behind the last position written: one decode span, and the next draft."""
    return max_span_tokens(config) + 1 + config.draft_max


def max_draft_step_tokens(config: EngineConfig) -> int:
    """Return the token limit of a decode step without a long span. Drafts are shortened to stay within it."""
    return min(config.parallel * (1 + config.draft_max), max(_MAX_VERIFIED_TOKENS, 2 * config.parallel))


def max_lookup_step_tokens(config: EngineConfig) -> int:
    """Return the token limit of a decode step with a long span, which has room for one other full draft."""
    return 2 + config.lookup_max + config.draft_max if config.lookup_max > config.draft_max else 0


def max_decode_tokens(config: EngineConfig) -> int:
    """Return the token limit of any decode step."""
    return max(max_draft_step_tokens(config), max_lookup_step_tokens(config))


def max_step_tokens(config: EngineConfig) -> int:
    """Return the token limit of any step."""
    return max(config.prefill_chunk, max_decode_tokens(config))
