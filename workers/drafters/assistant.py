"""The drafter for Gemma 4's assistant, whose layers attend to the target's KV cache and have none of their own."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter, DraftAdapter
from tandem.workers.layers.shared_kv_attention import SharedKVBatch
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import DraftRequest
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import upload


class AssistantDrafter(AutoregressiveDrafter):
    """Drafts every token at the position of the last accepted token, attending to the KV entries before it."""

    def __init__(self, model: Model, plan: Plan, adapter: DraftAdapter) -> None:
        super().__init__(model, plan, adapter)
        self._positions = torch.full_like(self._sampler.last_sampled, -1)  # It holds that position for each slot.

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        starts = {span.slot: span.start for span in request.last_tokens}
        upload([starts.get(slot, -1) for slot in range(len(self._positions))], self._positions)
        return super().propose(request)

    def _store_kv(self, inputs: StepInputs, target_hidden: Tensor) -> None:
        self._sampler.record_tokens(inputs)
        self._save_states(inputs, self._adapter.encode(target_hidden, inputs.batch.invariant))

    def _batch_for_layers(self, batch: Batch) -> Batch:
        positions = self._positions[batch.slots]
        cached = replace(batch, positions=(positions - 1).clamp_(min=-1))
        return SharedKVBatch(**vars(replace(batch, positions=positions)), cached=cached)
