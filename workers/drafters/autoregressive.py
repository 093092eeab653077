"""Drafts a token at a time from a token and the state before it: MTP, EAGLE-3 and Gemma's assistant."""

from typing import Protocol

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.drafters.hidden_state import HiddenStateDrafter
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import PENDING_TOKEN, DraftRequest, TokenSpan
from tandem.workers.runner.graph_runner import GraphRunner
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import Download


class DraftAdapter(Protocol):
    """What lies around the layer. A state is float32 and as wide as the drafter's residual."""

    input_size: int

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        """The states that the target's features stand for."""

    def fuse(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        """The layer's residual, and its attention's input. It may overwrite both arguments."""

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        """The drafter's own state, which stands in for the target's at a drafted position."""


def num_kept_states(limits: EngineConfig) -> int:
    """How many of its latest states a slot keeps. A checkpoint may be two drafts behind the newest."""
    return 2 * (1 + limits.draft_max)


class AutoregressiveDrafter(HiddenStateDrafter):
    """Position p takes token p and the state of position p - 1, so a page depends on no token after it."""

    def __init__(self, model: Model, plan: Plan, wiring: DraftAdapter, token_ids: Tensor | None = None) -> None:
        self._ring = num_kept_states(plan.engine_config)  # Position p's state is at p % ring.
        slots, device = plan.engine_config.parallel + 1, model.kernels.device
        self._states = torch.zeros(slots, self._ring, model.residual_size, device=device)
        super().__init__(model, plan, wiring.input_size, token_ids, [self._states])
        self._adapter, self._drafting = wiring, GraphRunner(self._draft, self._sampler, stride=1)
        self.sharded = plan.draft is None

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        self._sampler.grant(ask.page_table_updates)
        rounds = [ask.last_tokens]
        for made in range(1, max(ask.lengths.values())):
            rounds.append(
                [
                    TokenSpan(run.slot, run.start + made, [PENDING_TOKEN])
                    for run in ask.last_tokens
                    if ask.lengths[run.slot] > made
                ]
            )
        # Each round takes its tokens from the device, so the host waits once for the whole draft.
        downloads = [Download(self._drafting.run(runs)) for runs in rounds]
        drafts: dict[int, list[int]] = {slot: [] for slot in ask.lengths}
        for runs, download in zip(rounds, downloads, strict=True):
            for run, token in zip(runs, download.wait()[0], strict=False):
                drafts[run.slot].append(token)
        return drafts

    def _store_kv(self, inputs: StepInputs, features: Tensor) -> None:
        batch, states = inputs.batch, self._adapter.encode(features, inputs.batch.invariant)
        before, opening = states.roll(1, 0), batch.spans[:, 0]
        positions = batch.positions[opening]
        before[opening] = torch.where(positions[:, None] > 0, self._before(batch.slots[opening], positions), 0)
        self._save_states(inputs, states)
        self._model.store_kv(
            self._adapter.fuse(self._model.embed(self._sampler.record_tokens(inputs)), before, batch.invariant)[1],
            batch,
        )

    def _save_states(self, inputs: StepInputs, states: Tensor) -> None:
        batch = inputs.batch
        self._states[batch.slots if batch.invariant else inputs.closing_slots, batch.positions % self._ring] = states

    def _batch_for_layers(self, batch: Batch) -> Batch:
        return batch

    def _draft(self, inputs: StepInputs) -> Tensor:
        model, batch, for_layers = self._model, inputs.batch, self._batch_for_layers(inputs.batch)
        residual, x = self._adapter.fuse(
            model.embed(self._sampler.record_tokens(inputs)), self._before(batch.slots, batch.positions), True
        )
        hidden = model.forward(residual, for_layers, x=x)
        self._states[batch.slots, batch.positions % self._ring] = self._adapter.next_state(residual, hidden)
        sampled = self._draw(model.local_logits(hidden), batch.slots, batch.positions)
        self._sampler.last_sampled[batch.slots] = sampled
        return sampled

    def _before(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._states[slots, (positions - 1) % self._ring]
