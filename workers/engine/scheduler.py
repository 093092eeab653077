"""Decides what each step holds, and turns what it sampled into output. It touches no tensor."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.grammar import GrammarMatcher
from tandem.workers.engine.waiting_queue import WaitingQueue
from tandem.workers.kv_cache.page_pool import PageNames, PagePool
from tandem.workers.kv_cache.snapshots import Checkpoints
from tandem.workers.protocol.messages import EngineOutputs, Logprobs, Request, RequestOutput
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, NewSequence, Step, TokenSpan, max_decode_tokens
from tandem.workers.speculative.acceptance import Acceptance, by_chance, matching_prefix
from tandem.workers.speculative.draft_length import NOT_ASKED, AdaptivePacer, Asked, Pacer

_FEWEST_ROWS_APART = 16  # Each share of a batch is drafted for by itself, which pays only if it saves this many rows.


@dataclass(eq=False)
class _Sequence:
    request: Request
    tokens: list[int]  # the prompt and what has been sent
    names: PageNames
    guide: GrammarMatcher | None
    accepted: Acceptance
    slot: int = -1
    computed: int = 0  # positions whose cache entries are written or queued
    cached: int = 0  # of those, how many it found in the cache
    unread: int = 0  # tokens that queued steps will sample
    refused: bool = False  # its grammar cut the latest draft, which is a miss for the pacer
    last_step: int = 0  # the latest decode step that it was in
    decoding: bool = False
    over: bool = False

    @property
    def group(self) -> Hashable:
        return self if self.request.group is None else self.request.group

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - self.length


@dataclass(frozen=True)
class Scheduled:
    step: Step
    # For each run, whose next token it samples: nobody's, in the middle of a prompt.
    readers: list[_Sequence | None] = field(repr=False)
    asked: Asked = NOT_ASKED

    @property
    def guides(self) -> list[GrammarMatcher | None]:
        return [reader.guide if reader else None for reader in self.readers]


class Scheduler:
    """Prefill and decode take turns, and never share a step: a decoded token's arithmetic is always the same.

    With one tier, a step may be scheduled before the one before it is digested, while nothing is drafted or steered.
    With several, one may be at any time: the sequences are dealt out among the steps, and each decodes in one at most.
    """

    def __init__(
        self,
        limits: EngineConfig,
        cache_tokens: int,
        drafter: Drafter | None = None,
        pacer: Pacer | None = None,
        tiers: int = 1,
    ) -> None:
        self._limits, self._drafter, self._tiers = limits, drafter, tiers
        self._pacer = pacer or (AdaptivePacer(limits) if limits.adaptive else Pacer())
        self._steps = self._undigested = 0
        self._asked = NOT_ASKED  # for the step being scheduled
        self._pages = PagePool(cache_tokens, limits.reuse_prefixes)
        self._checkpoints = Checkpoints(limits.snapshots, self._pages)
        self._free_slots = list(reversed(range(limits.parallel)))
        self._waiting: WaitingQueue[_Sequence] = WaitingQueue()
        self._running: list[_Sequence] = []  # oldest first
        self._arrivals: list[NewSequence] = []
        self._prefilled_last = False
        forced = limits.synthetic_length
        self._accepted = matching_prefix if forced is None else by_chance(forced, limits.draft_max)

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    @property
    def _running_ahead(self) -> bool:
        """Sequences would decode from tokens that have not reached the host."""
        return self._tiers == 1 and self._undigested > 0

    def add(self, request: Request, guide: GrammarMatcher | None = None) -> None:
        accepted = self._accepted
        if self._limits.synthetic_length and (forced := request.drafting.synthetic_length):
            accepted = by_chance(forced, self._limits.draft_max, request.sampling.seed)
        tokens = request.prompt + request.output_tokens
        self._waiting.add(_Sequence(request, tokens, PageNames(tokens, request.cache_salt), guide, accepted))

    def cancel(self, request_id: int | None = None) -> None:
        """Without an id, every request."""
        for sequence in [*self._waiting, *self._running]:
            if request_id in (None, sequence.request.id):
                self._end(sequence)

    def report(self, outputs: list[RequestOutput]) -> EngineOutputs:
        return EngineOutputs(outputs, len(self._running), len(self._waiting), self._pages.tokens_used)

    def schedule(self) -> Scheduled | None:
        """None when nothing can run until a request comes or a step is digested."""
        drafting = self._drafter and not self._pacer.resting
        if drafting and self._running_ahead and any(sequence.decoding for sequence in self._running):
            self._pacer.think()
            return None
        self._admit()
        self._asked = NOT_ASKED
        turns = (self._decode, self._prefill) if self._prefilled_last else (self._prefill, self._decode)
        for turn in turns:
            if work := turn():
                self._prefilled_last = turn == self._prefill
                readers = [reader for _, reader in work]
                wanted = [r.request.logprobs for r in readers if r and r.request.logprobs is not None]
                arrivals, self._arrivals = self._arrivals, []
                runs, grants = [run for run, _ in work], self._pages.take_grants()
                logprobs, copies = max(wanted, default=None), self._checkpoints.take_copies()
                steered = any(reader and reader.guide for reader in readers)
                step = Step(self._prefilled_last, runs, arrivals, grants, logprobs, copies, steered)
                self._steps += 1
                self._undigested += 1
                return Scheduled(step, readers, self._asked)
        return None

    def update_from_output(self, scheduled: Scheduled, sampled: list[int], *logprobs: list) -> list[RequestOutput]:
        """Takes what `ModelRunner.launch` gave for the step."""
        self._undigested -= 1
        lengths = [] if scheduled.step.prefill else [len(run.tokens) - 1 for run in scheduled.step.spans]
        self._pacer.digested(lengths, scheduled.asked)
        outputs, row = [], 0
        for run, sequence in zip(scheduled.step.spans, scheduled.readers, strict=True):
            draft = [] if scheduled.step.prefill else run.tokens[1:]
            rows, row = slice(row, row + len(draft) + 1), row + len(draft) + 1
            if sequence and not sequence.over:
                outputs.append(self._commit(sequence, draft, sampled[rows], [each[rows] for each in logprobs]))
        return outputs

    def _commit(self, sequence: _Sequence, draft: list[int], sampled: list[int], logprobs: list[list]) -> RequestOutput:
        request = sequence.request
        accepted = sequence.accepted(draft, sampled) if draft else 0
        if self._drafter:
            self._pacer.verified(sequence.slot, len(draft) + sequence.refused, accepted)
        tokens = [*draft[:accepted], sampled[accepted]]
        stop = next((i for i, token in enumerate(tokens) if token in request.stop_tokens), None)
        if stop is not None:
            tokens = tokens[: stop + 1]
        if sequence.guide and (fault := sequence.guide.advance(tokens)):
            self._end(sequence)
            return RequestOutput(request.id, [], finish="error", error=fault)
        first = len(sequence.tokens) == len(request.prompt)
        sequence.tokens += tokens
        self._pages.publish(sequence.slot, sequence.names, len(sequence.tokens) - 1)
        sequence.unread -= 1
        sequence.computed += accepted
        full = len(sequence.tokens) == len(request.prompt) + request.max_tokens
        if stop is not None or full:
            self._end(sequence)
        elif self._drafter:
            self._drafter.append_tokens(sequence.slot, tokens)
        top = request.logprobs
        rows = zip(*logprobs, strict=True)
        return RequestOutput(
            request.id,
            tokens,
            cached=sequence.cached if first else 0,
            draft=draft,
            accepted=min(accepted, len(tokens)),
            logprobs=None if top is None else [Logprobs(p, ids[:top], ps[:top]) for p, ids, ps in rows][: len(tokens)],
            finish="stop" if stop is not None else "length" if full else None,
        )

    def _admit(self) -> None:
        while self._waiting and self._free_slots:
            sequence = self._waiting.peek(self._running)
            request = sequence.request
            known = self._pages.known_prefix(sequence.names, sequence.length) if request.cache_prompt else []
            needed = self._pages.pages_needed(sequence.length, self._checkpoints.resumable(known))
            # A spare page for each running sequence keeps a newcomer from being preempted at once.
            if needed + len(self._running) > self._pages.free_pages:
                return
            self._waiting.remove(sequence)
            self._running.append(sequence)
            sequence.slot = self._free_slots.pop()
            sequence.cached = sequence.computed = self._checkpoints.resume(sequence.slot, known, sequence.length)
            self._pages.reserve(sequence.slot, sequence.length)
            arrival = NewSequence(sequence.slot, len(request.prompt), request.sampling)
            self._arrivals.append(replace(arrival, known=sequence.tokens[: sequence.cached]))
            if self._drafter:
                # Under forced acceptance, a lookup would only spare the drafter the work that is being timed.
                terms, text = request.drafting, None if self._limits.synthetic_length else sequence.tokens
                self._pacer.begin(sequence.slot, terms.draft_min, terms.draft_max, text)
                self._drafter.add_sequence(
                    replace(arrival, cache_salt=request.cache_salt, cache_prompt=request.cache_prompt)
                )
                self._drafter.append_tokens(sequence.slot, sequence.tokens)

    def _prefill(self) -> list[tuple[TokenSpan, _Sequence | None]]:
        work: list[tuple[TokenSpan, _Sequence | None]] = []
        room = self._limits.prefill_chunk
        for sequence in self._running:
            if room and not sequence.decoding:
                self._checkpoints.prefilled(sequence.slot, sequence.computed)
                end = self._checkpoints.pause(sequence.slot, sequence.computed + room)
                run = TokenSpan(sequence.slot, sequence.computed, sequence.tokens[sequence.computed : end])
                room -= len(run.tokens)
                sequence.computed += len(run.tokens)
                self._pages.publish(sequence.slot, sequence.names, sequence.computed)
                sequence.decoding = sequence.computed == len(sequence.tokens)
                sequence.unread += sequence.decoding
                work.append((run, sequence if sequence.decoding else None))
        return work

    def _decode(self) -> list[tuple[TokenSpan, _Sequence | None]]:
        ready = self._whole_batch() if self._tiers == 1 else self._share_of_batch()
        drafts = self._drafts(ready)
        work: list[tuple[TokenSpan, _Sequence | None]] = []
        for sequence in ready:
            self._pages.publish(sequence.slot, sequence.names, sequence.computed)
            self._checkpoints.decoded(sequence.slot, sequence.computed)
            anchor = PENDING_TOKEN if sequence.unread else sequence.tokens[-1]
            proposed = drafts.get(sequence.slot, [])
            draft = sequence.guide.cut(proposed) if sequence.guide else proposed
            sequence.refused = len(draft) < len(proposed)
            work.append((TokenSpan(sequence.slot, sequence.computed, [anchor, *draft]), sequence))
            sequence.computed += 1
            sequence.unread += 1
        return work

    def _whole_batch(self) -> list[_Sequence]:
        # Preemption shortens the list from its end.
        return [each for each in self._running if each.decoding and each.tokens_left and self._make_room(each)]

    def _share_of_batch(self) -> list[_Sequence]:
        """Those that have waited longest: so few that every tier has a step to work on, unless prompts see to that."""
        count = sum(sequence.decoding for sequence in self._running)
        shares = self._tiers if count == len(self._running) else 1
        if self._drafter:
            shares = min(shares, max(1, count * (1 + self._limits.draft_max) // _FEWEST_ROWS_APART))
        chosen: list[_Sequence] = []
        for sequence in sorted(self._running, key=lambda each: each.last_step):
            if len(chosen) * shares < count and sequence.decoding and not sequence.unread and self._make_room(sequence):
                sequence.last_step = self._steps
                chosen.append(sequence)
        return [sequence for sequence in chosen if sequence.decoding]  # One may have been preempted for the next.

    def _make_room(self, sequence: _Sequence) -> bool:
        """Reserve a sequence's next position, sending younger ones back to the queue if the cache is full."""
        while self._pages.room(sequence.slot) <= sequence.computed:
            youngest = self._running[-1]
            if youngest is sequence or youngest.unread:
                return False
            self._unseat(youngest)
            youngest.decoding = youngest.refused = False
            self._waiting.add_preempted(youngest)
        self._pages.reserve(sequence.slot, sequence.computed + 1)
        return True

    def _drafts(self, ready: list[_Sequence]) -> dict[int, list[int]]:
        if not self._drafter or not ready:
            return {}
        longest = min(self._limits.draft_max, max_decode_tokens(self._limits) // len(ready) - 1)
        counts, anchors = {}, []
        lengths = self._pacer.lengths([sequence.slot for sequence in ready], longest)
        for sequence, length in zip(ready, lengths, strict=True):
            count = min(length, sequence.tokens_left - 1, self._pages.room(sequence.slot) - sequence.length)
            if count > 0 and not self._running_ahead:
                self._pages.reserve(sequence.slot, sequence.length + count)
                counts[sequence.slot] = count
                anchors.append(TokenSpan(sequence.slot, sequence.computed, sequence.tokens[-1:]))
        if not counts:
            return {}
        proposals = self._pacer.look_up(counts)
        if asked := {slot: count for slot, count in counts.items() if slot not in proposals}:
            start, anchors = self._pacer.clock(), [run for run in anchors if run.slot in asked]
            proposals |= self._drafter.propose(DraftRequest(anchors, asked, self._pages.grants))
            self._asked = Asked(len(asked), max(asked.values()), self._pacer.clock() - start)
        fewest = self._limits.draft_min
        return {slot: draft for slot, draft in proposals.items() if len(draft) >= min(fewest, counts[slot])}

    def _end(self, sequence: _Sequence) -> None:
        sequence.over = True
        if sequence in self._running:
            self._unseat(sequence)
        else:
            self._waiting.remove(sequence)

    def _unseat(self, sequence: _Sequence) -> None:
        """Steps that are already queued run before the slot's next owner's, so this need not wait for them."""
        self._running.remove(sequence)
        self._pages.release(sequence.slot)
        self._free_slots.append(sequence.slot)
        if self._drafter:
            self._drafter.remove_sequence(sequence.slot)
