"""Loads all that the plan gives to one rank: its part of the target, and whatever it has of the drafter."""

from typing import Any

from tandem.kernels.backends.interface import Kernels
from tandem.placement.schema.plan import Plan
from tandem.workers.device.devices import tune_kernels
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.draft_models.loading import load_drafter
from tandem.workers.draft_models.registry import planned_drafter
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe
from tandem.workers.protocol.step import max_step_tokens
from tandem.workers.runner.model_runner import ModelRunner
from tandem.workers.runner.startup import Progress, make_ready, open_loader
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.speculative.hidden_states import HiddenStateSender
from tandem.workers.speculative.remote import RemoteDrafter, all_on_gpus
from tandem.workers.weights.lending import WeightLender


class Rank:
    """Every rank must be in the constructor at the same time."""

    def __init__(
        self, plan: Plan, rank: int, kernels: Kernels[Any], collectives: Collectives, progress: Progress | None = None
    ) -> None:
        process, target, draft = plan.shards[rank], describe(open_checkpoint(plan.model)), plan.draft
        # A drafter without a process of its own lies in every rank of the last tier, and reads the target's file too.
        sharded = planned_drafter(plan, target) if not draft and rank in plan.tiers[-1].ranks else None
        loader = open_loader(plan, process, [*([sharded.architecture] if sharded else []), target], kernels, progress)
        lent = draft.lent if draft and rank == plan.lender else ()
        ends = [each for each in {target.embedding, target.head} if each.name in lent]
        self.lender = WeightLender(loader, ends, across_processes=not (draft and draft.inline))
        model = Model(target, range(*process.layers), loader, collectives)
        self.vocabulary_size = target.vocabulary_size
        self.runner = ModelRunner(
            model, plan.engine_config, plan.max_model_len, plan.engine_config.aux_layers, for_mtp=bool(sharded)
        )

        self.drafter: Drafter | None = None
        if sharded:
            own = Model(sharded.architecture, range(len(sharded.architecture.layers)), loader, collectives)
            self.drafter = sharded.build(own, loader, plan)
        elif rank == plan.leader:
            self.drafter = self._leaders_drafter(plan, target, kernels)
        collectives.barrier("loaded")
        tune_kernels(kernels, plan.engine_config.prefill_chunk)
        collectives.barrier("tuned")
        processes = [process, *(draft.parts if draft and draft.inline and rank == plan.leader else ())]
        make_ready([self.runner, *filter(None, [self.drafter])], [(kernels.device, each) for each in processes])

    def _leaders_drafter(self, plan: Plan, target: Architecture, kernels: Kernels[Any]) -> Drafter | None:
        if not plan.draft:
            return NgramDrafter() if plan.spec_type == "ngram" else None
        if plan.draft.inline:
            blueprint = planned_drafter(plan, target)
            assert blueprint
            return load_drafter(plan, blueprint, [kernels], self.lender.packed)
        feed = (
            HiddenStateSender(self.runner.target_states.features, max_step_tokens(plan.engine_config))
            if plan.engine_config.aux_layers
            else None
        )
        return RemoteDrafter(target.vocabulary_size, feed, on_gpu=all_on_gpus(plan))
