"""The drafter for `draft-simple`, which runs a small independent model with the target's vocabulary."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.base import Drafter, common_prefix_length
from tandem.workers.kv_cache.offload import Offloader
from tandem.workers.kv_cache.page_pool import PageHashes, PagePool
from tandem.workers.kv_cache.snapshots import StateSnapshots
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, NewSequence, Step, TokenSpan
from tandem.workers.runner.model_runner import ModelRunner
from tandem.workers.runner.transfers import Download

# A fully accepted draft leaves two tokens to run: its last one, and the target's. A longer backlog is prefilled.
_MAX_DECODE_BACKLOG = 2


@dataclass
class _Context:
    """The draft model's progress on one sequence."""

    sequence: NewSequence
    tokens: list[int]
    page_hashes: PageHashes
    num_computed: int = 0  # This many of `tokens` are in the KV cache.
    speculated: list[int] = field(default_factory=list)  # These draft tokens follow them in the KV cache.


class ModelDrafter(Drafter):
    """Has its own KV cache and prefix cache. It samples with the request's seed, and so with the target's noise."""

    def __init__(self, model: Model, plan: Plan, target_vocabulary_size: int) -> None:
        self._runner = ModelRunner(model, replace(plan.engine_config, lookup_max=0), plan.max_model_len)
        self._chunk = plan.engine_config.prefill_chunk
        self._pages = PagePool(plan.ctx_size, plan.engine_config.reuse_prefixes)
        self._plan, self._host_cache = plan, self._runner.host_cache
        no_snapshots = StateSnapshots(0, self._pages)
        self._offloader = Offloader(plan.engine_config, self._pages, no_snapshots, self._host_cache.on_disk)
        self._target_vocabulary_size = target_vocabulary_size  # The two vocabularies may be padded differently.
        self._contexts: dict[int, _Context] = {}
        self._new_sequences: list[NewSequence] = []

    def capture_graphs(self) -> None:
        self._runner.capture_graphs()

    def warm_up(self) -> None:
        self._runner.warm_up()

    def add_sequence(self, sequence: NewSequence) -> None:
        tokens: list[int] = []
        self._contexts[sequence.slot] = _Context(sequence, tokens, PageHashes(tokens, sequence.cache_salt))

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        context = self._contexts[slot]
        context.tokens += tokens
        context.num_computed += common_prefix_length(context.speculated, tokens[:-1])
        context.speculated = []

    def remove_sequence(self, slot: int) -> None:
        del self._contexts[slot]
        self._pages.free(slot)

    def save_cache(self, seconds: float) -> None:
        self._offloader.save(self._plan, seconds, self._host_cache.apply)

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        lengths = {slot: length for slot, length in request.lengths.items() if self._catch_up(slot, length)}
        if not lengths:
            return {}
        contexts = {slot: self._contexts[slot] for slot in lengths}
        rounds = [[TokenSpan(slot, c.num_computed, c.tokens[c.num_computed :]) for slot, c in contexts.items()]]
        for n in range(1, max(lengths.values())):
            slots = (slot for slot, length in lengths.items() if length > n)
            rounds.append([TokenSpan(slot, len(contexts[slot].tokens) + n - 1, [PENDING_TOKEN]) for slot in slots])
        # Each round reads the previous round's tokens on the device, so the host waits only once for the whole draft.
        downloads = [self._launch(spans, prefill=False) for spans in rounds]

        drafts: dict[int, list[int]] = {slot: [] for slot in lengths}
        for spans, download in zip(rounds, downloads, strict=True):
            (sampled,), end = download.wait(), 0
            for span in spans:
                end += len(span.tokens)
                drafts[span.slot].append(sampled[end - 1])
        for slot, context in contexts.items():
            context.num_computed, context.speculated = len(context.tokens), drafts[slot][:-1]
            self._pages.commit(slot, context.page_hashes, context.num_computed)
        return {slot: self._known_to_target(draft) for slot, draft in drafts.items()}

    def _catch_up(self, slot: int, draft_length: int) -> bool:
        """Allocate pages for a draft and prefill the backlog, or return False if the KV cache is too full.

        That happens only if the target's sequences share more pages than the drafter's do.
        """
        context, pages = self._contexts[slot], self._pages
        tokens, length = context.tokens, len(context.tokens) + draft_length - 1
        if not context.num_computed:
            prefix = self._cached_prefix(context) if context.sequence.cache_prompt else []
            cached = tokens[: pages.attach(slot, prefix)]
            if pages.capacity(slot) < length:
                pages.free(slot)
                return False
            context.num_computed = len(cached)
            self._new_sequences.append(replace(context.sequence, cached_tokens=cached))
        if pages.capacity(slot) < length:
            return False
        pages.allocate(slot, length)
        context.num_computed = min(context.num_computed, len(tokens) - 1)
        while len(tokens) - (start := context.num_computed) > _MAX_DECODE_BACKLOG:
            context.num_computed = end = min(start + self._chunk, len(tokens) - 1)
            self._launch([TokenSpan(slot, start, tokens[start:end])], prefill=True)
            pages.commit(slot, context.page_hashes, end)
        return True

    def _cached_prefix(self, context: _Context) -> list[bytes]:
        """Return a sequence's cached prefix, after restoring its evicted pages if there is room for them."""
        pages, offloader, hashes, length = self._pages, self._offloader, context.page_hashes, len(context.tokens)
        if pages.pages_needed(length, pages.match(hashes, length)) <= pages.num_free_pages:
            while not offloader.restore(pages.match(hashes, length, offloader.has_page)):
                offloader.run_transfers(self._host_cache.apply)
        return pages.match(hashes, length)

    def _launch(self, spans: list[TokenSpan], prefill: bool) -> Download:
        new_sequences, self._new_sequences = self._new_sequences, []
        if updates := self._pages.take_updates():
            self._offloader.store_ahead()
        step = Step(prefill, spans, new_sequences, updates, transfers=self._offloader.take_transfers())
        download = self._runner.launch(step)
        assert download
        return download

    def _known_to_target(self, draft: list[int]) -> list[int]:
        """Return the draft up to the first token that lies outside the target's vocabulary."""
        return draft[: next((i for i, token in enumerate(draft) if token >= self._target_vocabulary_size), len(draft))]
