"""The drafters for MTP, EAGLE-3 and Gemma 4's assistant. They predict one token at a time from the previous state."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.hidden_state import HiddenStateDrafter
from tandem.workers.layers.shared_kv_attention import SharedKVBatch
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, TokenSpan, rollback_tokens
from tandem.workers.runner.images import ImageInputs
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import upload


class DraftAdapter(Protocol):
    """The projections around a draft model's layers. A state is float32, and has the size of the drafter's residual."""

    input_size: int  # This is the size of the target's hidden states.

    def encode(self, target_hidden: Tensor, invariant: bool, /) -> Tensor:
        """Convert the target's hidden states to states."""

    def fuse(self, embedded: Tensor, previous: Tensor, invariant: bool, /) -> tuple[Tensor, Tensor]:
        """Return the first layer's residual and its attention's input. Both arguments may be overwritten."""

    def next_state(self, residual: Tensor, hidden: Tensor, /) -> Tensor:
        """Return the drafter's own state, which replaces the target's at a drafted position."""


class AutoregressiveDrafter(HiddenStateDrafter):
    """Position p takes token p and the state of position p - 1, so a page never depends on a later token."""

    images: ImageInputs | None = None  # An MTP block takes the target's image rows and M-RoPE positions.

    def __init__(self, model: Model, plan: Plan, adapter: DraftAdapter, token_ids: Tensor | None = None) -> None:
        self._adapter, self._ring_size = adapter, rollback_tokens(plan.engine_config)
        shape = plan.engine_config.parallel + 1, self._ring_size, model.residual_size
        self._states = model.kv_cache.add_state(shape)  # Position p is at p % ring_size.
        super().__init__(model, plan, adapter.input_size, token_ids, stride=1)

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        self._page_table.update(request.page_table_updates)
        lengths, rounds = request.lengths, [request.last_tokens]
        for n in range(1, max(lengths.values())):
            rounds.append([TokenSpan(s.slot, s.start + n, [PENDING_TOKEN]) for s in rounds[0] if lengths[s.slot] > n])
        # Each round reads the previous round's tokens on the device, so the host waits only once for the whole draft.
        downloads = [self._launch_draft(spans) for spans in rounds]
        drafts: dict[int, list[int]] = {slot: [] for slot in lengths}
        for spans, download in zip(rounds, downloads, strict=True):
            for span, token in zip(spans, download.wait()[0], strict=False):
                drafts[span.slot].append(token)
        return drafts

    def _store_kv(self, inputs: StepInputs, target_hidden: Tensor) -> None:
        batch, states = inputs.batch, self._adapter.encode(target_hidden, inputs.batch.invariant)
        previous, firsts = states.roll(1, 0), batch.spans[:, 0]
        positions = batch.positions[firsts]
        previous[firsts] = torch.where(positions[:, None] > 0, self._state_before(batch.slots[firsts], positions), 0)
        self._save_states(inputs, states)
        batch, add_images = self.images.for_pass(batch) if self.images else (batch, None)
        embedded = self._model.embed(self._sampler.record_tokens(inputs), add_images)
        self._model.store_kv(self._adapter.fuse(embedded, previous, batch.invariant)[1], batch)

    def _save_states(self, inputs: StepInputs, states: Tensor) -> None:
        """Save every state of a decode step, since any token may be the last accepted. Of a prefill, save the last."""
        slots = inputs.batch.slots if inputs.batch.invariant else inputs.last_token_slots
        self._states[slots, inputs.batch.positions % self._ring_size] = states

    def _batch_for_layers(self, batch: Batch) -> Batch:
        return self.images.for_pass(batch)[0] if self.images else batch

    def _draft(self, inputs: StepInputs) -> tuple[Tensor, ...]:
        model, batch, layer_batch = self._model, inputs.batch, self._batch_for_layers(inputs.batch)
        embedded = model.embed(self._sampler.record_tokens(inputs))
        residual, x = self._adapter.fuse(embedded, self._state_before(batch.slots, batch.positions), True)
        hidden = model.forward(residual, layer_batch, x=x)
        self._states[batch.slots, batch.positions % self._ring_size] = self._adapter.next_state(residual, hidden)
        sampled = self._sample(model.local_logits(hidden), batch.slots, batch.positions)
        self._sampler.last_sampled[batch.slots] = sampled
        return (sampled,)

    def _state_before(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._states[slots, (positions - 1) % self._ring_size]


class AssistantDrafter(AutoregressiveDrafter):
    """Gemma 4's assistant, whose layers attend to the target's KV cache and have none of their own.

    It drafts every token at the position of the last accepted token, attending to the KV entries before it.
    """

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
