"""Drafts a token at a time from a token and the state before it: MTP, EAGLE-3 and Gemma's assistant."""

from typing import Protocol

import torch
from torch import Tensor

from tandem.kernels.interface import Batch
from tandem.placement.plan import Limits, Plan
from tandem.workers.drafters.following import Follower
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.passes import Passes
from tandem.workers.engine.step import LATEST, Ask, Run
from tandem.workers.engine.transfers import Download
from tandem.workers.models.model import Model


class Wiring(Protocol):
    """What lies around the layer. A state is float32 and as wide as the drafter's residual."""

    feature_width: int

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        """The states that the target's features stand for."""

    def join(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        """The layer's residual, and its attention's input. It may overwrite both arguments."""

    def carry(self, residual: Tensor, hidden: Tensor) -> Tensor:
        """The drafter's own state, which stands in for the target's at a drafted position."""


def kept_states(limits: Limits) -> int:
    """How many of its latest states a slot keeps. A checkpoint may be two drafts behind the newest."""
    return 2 * (1 + limits.draft_max)


class ChainDrafter(Follower):
    """Position p takes token p and the state of position p - 1, so a page depends on no token after it."""

    def __init__(self, model: Model, plan: Plan, wiring: Wiring, token_ids: Tensor | None = None) -> None:
        self._ring = kept_states(plan.limits)  # Position p's state is at p % ring.
        slots, device = plan.limits.parallel + 1, model.kernels.device
        self._states = torch.zeros(slots, self._ring, model.residual_width, device=device)
        super().__init__(model, plan, wiring.feature_width, token_ids, [self._states])
        self._wiring, self._drafting = wiring, Passes(self._draft, self._seats, stride=1)
        self.sharded = plan.draft is None

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        self._seats.grant(ask.grants)
        rounds = [ask.anchors]
        for made in range(1, max(ask.counts.values())):
            rounds.append(
                [Run(run.slot, run.start + made, [LATEST]) for run in ask.anchors if ask.counts[run.slot] > made]
            )
        # Each round takes its tokens from the device, so the host waits once for the whole draft.
        downloads = [Download(self._drafting.run(runs)) for runs in rounds]
        drafts: dict[int, list[int]] = {slot: [] for slot in ask.counts}
        for runs, download in zip(rounds, downloads, strict=True):
            for run, token in zip(runs, download.wait()[0], strict=False):
                drafts[run.slot].append(token)
        return drafts

    def _store(self, inputs: Inputs, features: Tensor) -> None:
        batch, states = inputs.batch, self._wiring.encode(features, inputs.batch.invariant)
        before, opening = states.roll(1, 0), batch.spans[:, 0]
        positions = batch.positions[opening]
        before[opening] = torch.where(positions[:, None] > 0, self._before(batch.slots[opening], positions), 0)
        self._remember(inputs, states)
        self._model.store(
            self._wiring.join(self._model.embed(self._seats.record(inputs)), before, batch.invariant)[1], batch
        )

    def _remember(self, inputs: Inputs, states: Tensor) -> None:
        batch = inputs.batch
        self._states[batch.slots if batch.invariant else inputs.closing_slots, batch.positions % self._ring] = states

    def _batch_for_layers(self, batch: Batch) -> Batch:
        return batch

    def _draft(self, inputs: Inputs) -> Tensor:
        model, batch, for_layers = self._model, inputs.batch, self._batch_for_layers(inputs.batch)
        residual, x = self._wiring.join(
            model.embed(self._seats.record(inputs)), self._before(batch.slots, batch.positions), True
        )
        hidden = model.run_layers(residual, for_layers, x=x)
        self._states[batch.slots, batch.positions % self._ring] = self._wiring.carry(residual, hidden)
        sampled = self._draw(model.own_logits(hidden), batch.slots, batch.positions)
        self._seats.latest[batch.slots] = sampled
        return sampled

    def _before(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._states[slots, (positions - 1) % self._ring]
