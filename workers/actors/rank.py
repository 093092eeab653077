"""The loading of one rank: its part of the target model, and whatever part it has of the drafter."""

from typing import Any

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.stopwatch import timed
from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.rope_overrides import with_rope
from tandem.workers.device.devices import tune_kernels
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.draft_models.loading import load_drafter
from tandem.workers.draft_models.registry import planned_drafter
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe
from tandem.workers.protocol.step import max_step_tokens
from tandem.workers.runner.cache_identity import cache_identity
from tandem.workers.runner.images import ImageInputs
from tandem.workers.runner.model_runner import ModelRunner
from tandem.workers.runner.startup import make_ready, open_loader
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.speculative.hidden_states import HiddenStateSender
from tandem.workers.speculative.remote import RemoteDrafter, all_on_gpus
from tandem.workers.weights.lending import WeightLender
from tandem.workers.weights.loader import Progress, WeightLoader


class Rank:
    """A loaded rank that is ready for its first step. All ranks must be constructed at the same time."""

    def __init__(
        self, plan: Plan, rank: int, kernels: Kernels[Any], collectives: Collectives, progress: Progress | None = None
    ) -> None:
        self._plan, self._rank, self._kernels, self._collectives = plan, rank, kernels, collectives
        with timed("headers"):
            self._target = describe(with_rope(open_checkpoint(plan.model), plan.engine_config.rope))
        self.vocabulary_size = self._target.vocabulary_size
        # A drafter without a process of its own is sharded over the last tier. Its checkpoint includes the target's.
        in_shards = not plan.draft and rank in plan.tiers[-1].ranks
        self.sharded_drafter = planned_drafter(plan, self._target) if in_shards else None
        architectures = [*([self.sharded_drafter.architecture] if self.sharded_drafter else []), self._target]
        images = ImageInputs(plan, rank, self._target, kernels, collectives) if plan.engine_config.vision else None
        loader = open_loader(plan, plan.shards[rank], architectures, kernels, progress)
        if images:
            images.load()
        identity = cache_identity(plan, f"rank {rank}", [plan.shards[rank]])
        self._kv_cache = KVCache(plan.engine_config, plan.ctx_size, kernels.device, identity)
        self.lender = self._lend_weights(loader)
        self.runner = self._load_target(loader)
        self.drafter = self._load_drafter(loader)
        if images:
            self.runner.images = images
            if self.sharded_drafter and isinstance(self.drafter, AutoregressiveDrafter):
                self.drafter.images = images
        self._warm_up()
        self.runner.lends_scratch = kernels.device.type == "cuda"

    def _lend_weights(self, loader: WeightLoader) -> WeightLender:
        """Load the embedding and LM head that the drafter borrows. The target model then uses the same memory."""
        draft, target = self._plan.draft, self._target
        names = draft.lent if draft and self._rank == self._plan.lender else ()
        weights = [each for each in {target.embedding, target.head} if each.name in names]
        return WeightLender(loader, weights, across_processes=not (draft and draft.inline))

    def _load_target(self, loader: WeightLoader) -> ModelRunner:
        plan, config = self._plan, self._plan.engine_config
        with timed("layers"):
            layers = range(*plan.shards[self._rank].layers)
            model = Model(self._target, layers, loader, self._collectives, self._kv_cache)
        return ModelRunner(model, config, plan.max_model_len, config.aux_layers, for_mtp=bool(self.sharded_drafter))

    def _load_drafter(self, loader: WeightLoader) -> Drafter | None:
        """Return this rank's part of a sharded drafter. Only the leader has any other kind."""
        plan, config = self._plan, self._plan.engine_config
        if spec := self.sharded_drafter:
            layers, kv_cache = range(len(spec.architecture.layers)), self._kv_cache.for_drafter()
            return spec.build(Model(spec.architecture, layers, loader, self._collectives, kv_cache), loader, plan)
        if self._rank != plan.leader or not plan.draft:
            return NgramDrafter() if self._rank == plan.leader and plan.spec_type == "ngram" else None
        if plan.draft.inline and (spec := planned_drafter(plan, self._target)):
            return load_drafter(plan, spec, [self._kernels], self.lender.packed)
        hidden = self.runner.target_states.hidden
        sender = HiddenStateSender(hidden, max_step_tokens(config)) if config.aux_layers else None
        return RemoteDrafter(self.vocabulary_size, sender, on_gpu=all_on_gpus(plan))

    def _warm_up(self) -> None:
        """Tune the kernels, capture the CUDA graphs and claim the rest of the planned memory."""
        plan, draft, rank, kernels = self._plan, self._plan.draft, self._rank, self._kernels
        self._collectives.barrier("loaded")
        tune_kernels(kernels, plan.engine_config.prefill_chunk)
        self._collectives.barrier("tuned")
        parts = [plan.shards[rank], *(draft.parts if draft and draft.inline and rank == plan.leader else ())]
        make_ready([self.runner, *filter(None, [self.drafter])], [(kernels.device, each) for each in parts])
