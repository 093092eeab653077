"""The scheduler, which chooses the tokens of each step and turns the sampled tokens into outputs."""

from typing import NamedTuple

from msgspec.structs import replace

from tandem.kernels.batch import SHORT_PREFILL_TOKENS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.engine.logits_processors import LogitsProcessors
from tandem.workers.engine.prompt_reader import PromptReader
from tandem.workers.engine.sequence import Sequence
from tandem.workers.engine.waiting_queue import WaitingQueue
from tandem.workers.kv_cache.manager import KVCacheManager
from tandem.workers.protocol.messages import EngineOutputs, Logprobs, Request, RequestOutput
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, NewSequence, PromptRead, Step, TokenSpan
from tandem.workers.speculative.speculator import Speculator

# A prompt lets later, shorter ones go first until this many times its own length has been prefilled.
_PREFILL_SLACK = 8
# With this many prompts left out of a half-empty chunk, saving a step gains them more than filling it costs the others.
_BACKLOG = 4

_Work = list[tuple[TokenSpan, Sequence | None]]


class ScheduledStep(NamedTuple):
    step: Step
    # This holds the sequence that gets each span's sampled tokens, or None while its prefill is unfinished.
    sequences: list[Sequence | None]
    readers: tuple[PromptReader, ...] = ()  # These get the results of the step's reads.


class Scheduler:
    """Does continuous batching with chunked prefill and preemption. It touches no tensor.

    Prefill and decode alternate and never share a step, so a decoded token's arithmetic is always the same. With
    one tier, a long prefill step is pausable: until `end_pause`, `schedule` gives decode steps to run inside it.

    With one tier, a step can be scheduled while the previous one is in flight (asynchronous scheduling), unless it
    needs drafts or masks. With several tiers, the batch is divided into microbatches that are in flight
    together, and a sequence is in at most one of them.
    """

    def __init__(
        self, config: EngineConfig, kv_cache: KVCacheManager, speculator: Speculator, tiers: int = 1, cuts: bool = False
    ) -> None:
        """With `cuts`, a prompt's last chunk is one step, and takes its snapshots on the way."""
        self._config, self._kv_cache, self._speculator, self._tiers = config, kv_cache, speculator, tiers
        self._may_cut = cuts
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # The oldest comes first.
        self._new_sequences: list[NewSequence] = []
        self._reads: dict[PromptReader, PromptRead] = {}  # The next step carries these.
        self._num_steps = self._num_in_flight = 0
        self._last_was_prefill = self._waited_for_disk = False
        self._num_prefilled = 0  # This counts the tokens of all prefill steps so far.
        self._paused: list[Sequence] = []  # These are in the pausable step, and keep their slots and pages meanwhile.

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    @property
    def _is_async(self) -> bool:
        """Whether a decode step would start from tokens that the host has not read yet."""
        return self._tiers == 1 and self._num_in_flight > bool(self._paused)

    def add(self, request: Request, processors: LogitsProcessors | None = None) -> None:
        self._waiting.add(Sequence(request, processors))

    def cancel(self, request_id: int | None = None) -> None:
        """Abort one request, or all requests if no id is given."""
        for sequence in [*self._waiting, *self._running]:
            if request_id in (None, sequence.request.id):
                self._finish(sequence)

    def with_stats(self, outputs: list[RequestOutput]) -> EngineOutputs:
        used, offloader = self._kv_cache.tokens_used, self._kv_cache.offloader
        running, waiting = len(self._running), len(self._waiting)
        return EngineOutputs(outputs, running, waiting, used, offloader.restored_tokens, offloader.read_tokens)

    def schedule(self) -> ScheduledStep | None:
        """Return the next step, or None if nothing can run until a request arrives or a step finishes."""
        if self._is_async and self._speculator.is_drafting and any(each.decoding for each in self._running):
            self._speculator.plan_ahead()  # The next drafts depend on the tokens of the step in flight.
            return None
        if self._paused:
            self._speculator.on_step_done(Step(True, []))  # The prefill's time is not part of the decode step's cost.
            return self._decode_step()
        offloader = self._kv_cache.offloader
        if self._waited_for_disk and not offloader.is_reading:  # Decode steps alternate with the rounds of reads.
            self._waited_for_disk = False
            if scheduled := self._decode_step():
                return scheduled
        self._admit()
        if offloader.is_reading:
            self._waited_for_disk = True
            return None
        for prefill in (not self._last_was_prefill, self._last_was_prefill):
            if scheduled := self._prefill_step() if prefill else self._decode_step():
                return scheduled
        return None

    def end_pause(self) -> None:
        """Note that all of the pausable step has been launched, and free those of its sequences that were cancelled."""
        paused, self._paused, self._last_was_prefill = self._paused, [], True
        for sequence in paused:
            if sequence.finished:
                self._free(sequence)

    def update_from_output(self, scheduled: ScheduledStep, sampled: list[int], *logprobs: list) -> list[RequestOutput]:
        """Apply the results of `ModelRunner.launch` for the oldest step in flight, and return the requests' outputs."""
        self._num_in_flight -= 1
        self._speculator.on_step_done(scheduled.step)
        outputs, end = [], 0
        if readers := scheduled.readers:
            for reader, result in zip(readers, logprobs[-len(readers) :], strict=True):
                reader.add(result)
            logprobs = logprobs[: -len(readers)]
        for span, sequence in zip(scheduled.step.spans, scheduled.sequences, strict=True):
            draft = [] if scheduled.step.prefill else span.tokens[1:]
            rows, end = slice(end, end + len(draft) + 1), end + len(draft) + 1
            if sequence and not sequence.finished:
                outputs.append(self._append_tokens(sequence, draft, sampled[rows], [each[rows] for each in logprobs]))
                if sequence.reader:
                    outputs[-1], sequence.reader = sequence.reader.add_to(outputs[-1]), None
        return outputs

    def _admit(self) -> None:
        """Move waiting sequences into the running batch while there are slots and pages for them."""
        while self._waiting and self._kv_cache.free_slots:
            sequence = self._waiting.peek(self._running)
            request = sequence.request
            if not (admitted := self._kv_cache.admit(sequence.page_hashes, sequence.length, sequence.may_use_cache)):
                return
            self._waiting.remove(sequence)
            self._running.append(sequence)
            slot, cached = admitted
            sequence.slot, sequence.num_cached, sequence.num_computed = slot, cached, cached
            sequence.deadline = self._num_prefilled + _PREFILL_SLACK * (sequence.length - cached)
            self._new_sequences.append(
                NewSequence(slot, len(request.prompt), request.sampling, sequence.tokens[:cached])
            )
            self._speculator.add(slot, request, sequence.tokens)

    def _prefill_step(self) -> ScheduledStep | None:
        """Fill one prefill chunk from the unfinished prompts, and make it pausable if streams would wait for it."""
        if not (chosen := self._choose_prompts()):
            return None
        may_pause = self._tiers == 1 and self._config.decode_share and any(each.decoding for each in self._running)
        (first, limit), *others = chosen
        is_alone = not (others or first.reader or first.request.images or (may_pause and limit > SHORT_PREFILL_TOKENS))
        has_cuts = self._may_cut and is_alone and first.num_computed + limit == len(first.tokens)
        work: _Work = []
        for sequence, limit in chosen:
            start, length = sequence.num_computed, len(sequence.tokens)
            end = first_cut = self._kv_cache.before_prefill(sequence.slot, start, start + limit)
            if has_cuts:
                self._kv_cache.allocate(sequence.slot, end := length)
            sequence.num_computed, sequence.decoding = end, end == length
            sequence.num_pending += sequence.decoding
            images = self._kv_cache.images_in(sequence.slot, start, end)
            span = TokenSpan(sequence.slot, start, sequence.tokens[start:end], images)
            if sequence.reader and (read := sequence.reader.schedule(span, sum(len(each.tokens) for each, _ in work))):
                self._reads[sequence.reader] = read
            work.append((span, sequence if sequence.decoding else None))
        self._num_prefilled += (count := sum(len(span.tokens) for span, _ in work))
        if may_pause and count > SHORT_PREFILL_TOKENS:
            self._paused = [sequence for sequence, _ in chosen]
        scheduled = self._make_step(True, work)
        cuts = self._kv_cache.cuts_up_to(sequence.slot, first_cut, end)  # There are none unless the chunk was extended.
        return scheduled._replace(step=replace(scheduled.step, cuts=cuts))

    def _choose_prompts(self) -> list[tuple[Sequence, int]]:
        """Return the prompts of the next prefill chunk, earliest deadline first, each with its most tokens."""
        chosen: list[tuple[Sequence, int]] = []
        budget = size = self._config.prefill_chunk
        prompts = sorted((each for each in self._running if not each.decoding), key=lambda each: each.deadline)
        for sequence in prompts:
            left = len(sequence.tokens) - sequence.num_computed
            # Filling the chunk delays the shorter prompts' first tokens. An image may need a whole chunk.
            fills = len(prompts) - len(chosen) >= _BACKLOG and not sequence.request.images
            if chosen and left > budget and not (fills and 2 * budget >= size):
                break
            chosen.append((sequence, min(left, budget)))
            budget -= chosen[-1][1]
        if self._config.int8_prefill and size - budget > SHORT_PREFILL_TOKENS:
            return self._first_tokens([sequence for sequence, _ in chosen], prompts[len(chosen) :]) or chosen
        return chosen

    def _first_tokens(self, chosen: list[Sequence], later: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Return the first tokens that must run before an int8 chunk. Those of later long prompts join their step.

        A prompt's first token is the attention sink. Its huge activations cause half of the error of an int8 prefill.
        """
        if fresh := [each for each in chosen if not each.num_computed]:
            long = (each for each in later if len(each.tokens) > SHORT_PREFILL_TOKENS and not each.request.images)
            fresh += [each for each in long if not each.num_computed]
        return [(sequence, 1) for sequence in fresh[: self._config.prefill_chunk]]

    def _decode_step(self) -> ScheduledStep | None:
        """Give each decoding sequence a span of its last accepted token and its draft."""
        batch = self._whole_batch() if self._tiers == 1 else self._microbatch()
        drafts = self._propose(batch) if batch else {}
        work: _Work = []
        for sequence in batch:
            self._kv_cache.before_decode(sequence.slot, sequence.num_computed)
            last_token = PENDING_TOKEN if sequence.num_pending else sequence.tokens[-1]
            draft = drafts.get(sequence.slot, [])
            draft = sequence.processors.valid_prefix(draft) if sequence.processors else draft
            work.append((TokenSpan(sequence.slot, sequence.num_computed, [last_token, *draft]), sequence))
            sequence.num_computed += 1
            sequence.num_pending += 1
        return self._make_step(False, work) if work else None

    def _make_step(self, prefill: bool, work: _Work) -> ScheduledStep:
        spans, sequences = [span for span, _ in work], [sequence for _, sequence in work]
        logprobs = [each.request.logprobs for each in sequences if each and each.request.logprobs is not None]
        masked = any(each and each.processors and each.is_masked(span, prefill) for span, each in work)
        updates, copies, transfers = self._kv_cache.take_updates()
        most_logprobs, pausable = max(logprobs, default=None), prefill and bool(self._paused)
        step = Step(prefill, spans, self._new_sequences, updates, most_logprobs, copies, masked, pausable, transfers)
        self._new_sequences, self._last_was_prefill = [], prefill
        self._num_steps += 1
        self._num_in_flight += 1
        if reads := self._reads:
            self._reads = {}
            return ScheduledStep(replace(step, reads=list(reads.values())), sequences, tuple(reads))
        return ScheduledStep(step, sequences)

    def _whole_batch(self) -> list[Sequence]:
        # Preemption removes sequences only from the end of the list, so iterating over it is safe.
        ready = (each for each in self._running if each.decoding and each.tokens_left and each not in self._paused)
        return [each for each in ready if self._allocate_next(each)]

    def _microbatch(self) -> list[Sequence]:
        """Return the sequences that have waited longest, and few enough of them to leave a step for every tier."""
        count = sum(each.decoding for each in self._running)
        # While a prompt is being prefilled, its chunks keep the other tiers busy.
        parts = min(self._tiers, self._speculator.max_microbatches(count)) if count == len(self._running) else 1
        chosen: list[Sequence] = []
        for each in sorted(self._running, key=lambda each: each.last_decode_step):
            if len(chosen) * parts < count and each.decoding and not each.num_pending and self._allocate_next(each):
                each.last_decode_step = self._num_steps
                chosen.append(each)
        return [each for each in chosen if each.decoding]  # A later choice may have preempted an earlier one.

    def _allocate_next(self, sequence: Sequence) -> bool:
        """Allocate a sequence's next position, and preempt younger sequences if the KV cache is full."""
        while self._kv_cache.allocate(sequence.slot, sequence.num_computed + 1) <= sequence.num_computed:
            youngest = self._running[-1]
            if youngest is sequence or youngest.num_pending or youngest in self._paused:
                return False
            self._free(youngest)
            youngest.decoding = False
            self._waiting.add_preempted(youngest)
        return True

    def _propose(self, batch: list[Sequence]) -> dict[int, list[int]]:
        """Allocate pages for the drafts that the speculator wants, and return the drafts by slot."""
        last_tokens, lengths = [], {}
        for sequence, wanted in zip(batch, self._speculator.draft_lengths([each.slot for each in batch]), strict=True):
            if wanted and not self._is_async:
                end = sequence.length + min(wanted, sequence.tokens_left - 1)
                if (length := self._kv_cache.allocate(sequence.slot, end) - sequence.length) > 0:
                    lengths[sequence.slot] = length
                    last_tokens.append(TokenSpan(sequence.slot, sequence.num_computed, sequence.tokens[-1:]))
        if self._kv_cache.offloader.has_transfers:  # A drafter would overwrite evicted pages before they are copied.
            last_tokens, lengths = [], {}
        return self._speculator.propose(DraftRequest(last_tokens, lengths, self._kv_cache.pending_updates))

    def _append_tokens(self, sequence: Sequence, draft: list[int], sampled: list[int], logprobs: list) -> RequestOutput:
        """Verify a sequence's draft, append its new tokens, and finish it if it has reached a stop or its limit."""
        request = sequence.request
        tokens = self._speculator.verify(sequence.slot, draft, sampled)
        accepted = len(tokens) - 1
        stop = next((i for i, token in enumerate(tokens) if token in request.stop_tokens), None)
        if stop is not None:
            tokens = tokens[: stop + 1]
        if sequence.processors and (error := sequence.processors.advance(tokens)):
            self._finish(sequence)
            return RequestOutput(request.id, [], finish="error", error=error)
        is_first = len(sequence.tokens) == len(request.prompt)
        sequence.tokens += tokens
        self._kv_cache.commit(sequence.slot, len(sequence.tokens) - 1)
        sequence.num_pending -= 1
        sequence.num_computed += accepted
        at_limit = len(sequence.tokens) == len(request.prompt) + request.max_tokens
        if stop is not None or at_limit:
            self._finish(sequence)
        top, rows = request.logprobs, zip(*logprobs, strict=True)
        return RequestOutput(
            request.id,
            tokens,
            cached=sequence.num_cached if is_first else 0,
            draft=draft,
            accepted=min(accepted, len(tokens)),
            logprobs=None if top is None else [Logprobs(p, ids[:top], ps[:top]) for p, ids, ps in rows][: len(tokens)],
            finish="stop" if stop is not None else "length" if at_limit else None,
        )

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence not in self._running:
            self._waiting.remove(sequence)
        elif sequence not in self._paused:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Take a sequence out of the running batch, and free its slot and pages."""
        self._running.remove(sequence)
        self._kv_cache.free(sequence.slot)
        self._speculator.remove(sequence.slot)
