"""Drafts with a small model of the target's vocabulary."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.base import Drafter
from tandem.workers.kv_cache.page_pool import PageNames, PagePool
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, NewSequence, Step, TokenSpan
from tandem.workers.runner.model_runner import ModelRunner
from tandem.workers.runner.transfers import Download
from tandem.workers.speculative.acceptance import matching_prefix

# A fully accepted draft leaves its last token and the target's own to be run.
_USUAL_BACKLOG = 2


def simple(checkpoint: Checkpoint, target: Architecture) -> DrafterSpec:
    architecture = describe(checkpoint)
    if architecture.keeps_state:
        raise CheckpointError(
            f"{checkpoint.path}: a {checkpoint.architecture} model cannot be a draft-simple drafter, because its "
            "state cannot be rolled back over several steps. Use --spec-type draft-mtp or ngram, or another drafter."
        )
    return DrafterSpec(
        spec_type="draft-simple",
        architecture=architecture,
        build=lambda model, loader, plan: ModelDrafter(model, plan, target.vocabulary_size),
        default_length=4,
    )


@dataclass
class _Context:
    arrival: NewSequence
    tokens: list[int]
    names: PageNames
    computed: int = 0  # of `tokens`, those in the cache
    speculated: list[int] = field(default_factory=list)  # in the cache after them


class ModelDrafter(Drafter):
    """It samples as the request does, seed included, and so under the same noise as the target."""

    def __init__(self, model: Model, plan: Plan, target_vocabulary: int) -> None:
        self._runner = ModelRunner(model, plan.engine_config, plan.max_model_len)
        self._chunk = plan.engine_config.prefill_chunk
        self._pages = PagePool(plan.ctx_size, plan.engine_config.reuse_prefixes)
        self._target_vocabulary = target_vocabulary  # The two may be padded to different sizes.
        self._contexts: dict[int, _Context] = {}
        self._arrivals: list[NewSequence] = []

    def capture_graphs(self) -> None:
        self._runner.capture_graphs()

    def warm_up(self) -> None:
        self._runner.warm_up()

    def add_sequence(self, arrival: NewSequence) -> None:
        tokens: list[int] = []
        self._contexts[arrival.slot] = _Context(arrival, tokens, PageNames(tokens, arrival.cache_salt))

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        context = self._contexts[slot]
        context.tokens += tokens
        context.computed += matching_prefix(context.speculated, tokens[:-1])
        context.speculated = []

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        counts = {slot: count for slot, count in ask.lengths.items() if self._catch_up(slot, count)}
        if not counts:
            return {}
        contexts = {slot: self._contexts[slot] for slot in counts}
        rounds = [[TokenSpan(slot, each.computed, each.tokens[each.computed :]) for slot, each in contexts.items()]]
        for made in range(1, max(counts.values())):
            wanting = (slot for slot, count in counts.items() if count > made)
            rounds.append([TokenSpan(slot, len(contexts[slot].tokens) + made - 1, [PENDING_TOKEN]) for slot in wanting])
        # Each round takes its tokens from the device, so the GPU changes hands once for the whole draft.
        downloads = [self._launch(runs, prefill=False) for runs in rounds]

        drafts: dict[int, list[int]] = {slot: [] for slot in counts}
        for runs, download in zip(rounds, downloads, strict=True):
            (sampled,), rows = download.wait(), 0
            for run in runs:
                rows += len(run.tokens)
                drafts[run.slot].append(sampled[rows - 1])
        for slot, context in contexts.items():
            context.computed, context.speculated = len(context.tokens), drafts[slot][:-1]
            self._pages.publish(slot, context.names, context.computed)
        return {slot: self._known_to_target(draft) for slot, draft in drafts.items()}

    def remove_sequence(self, slot: int) -> None:
        del self._contexts[slot]
        self._pages.release(slot)

    def _catch_up(self, slot: int, count: int) -> bool:
        """False without room for the draft, which happens only where the target shares more pages than this does."""
        context = self._contexts[slot]
        length = len(context.tokens) + count - 1
        if not context.computed:
            names = self._pages.known_prefix(context.names, len(context.tokens)) if context.arrival.cache_prompt else []
            known = context.tokens[: self._pages.adopt(slot, names)]
            if self._pages.room(slot) < length:
                self._pages.release(slot)
                return False
            context.computed = len(known)
            self._arrivals.append(replace(context.arrival, known=known))
        if self._pages.room(slot) < length:
            return False
        self._pages.reserve(slot, length)
        context.computed = min(context.computed, len(context.tokens) - 1)
        while len(context.tokens) - context.computed > _USUAL_BACKLOG:
            end = min(context.computed + self._chunk, len(context.tokens) - 1)
            self._launch([TokenSpan(slot, context.computed, context.tokens[context.computed : end])], prefill=True)
            context.computed = end
            self._pages.publish(slot, context.names, end)
        return True

    def _launch(self, runs: list[TokenSpan], prefill: bool) -> Download:
        arrivals, self._arrivals = self._arrivals, []
        download = self._runner.launch(Step(prefill, runs, arrivals, self._pages.take_grants()))
        assert download
        return download

    def _known_to_target(self, draft: list[int]) -> list[int]:
        return draft[: next((i for i, token in enumerate(draft) if token >= self._target_vocabulary), len(draft))]
