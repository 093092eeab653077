"""Carries out steps on one rank's device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import Step, max_decode_tokens, max_step_tokens
from tandem.workers.runner.graph_runner import GraphRunner, warm_up_steps
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.sampler import Seats
from tandem.workers.runner.transfers import Download


class TargetStates(NamedTuple):
    """Of each row of a step, for a drafter. They hold until the next step."""

    tokens: Tensor
    features: Tensor  # the taps side by side; without any, what the head reads, or the streams it is made of


class _Pass(NamedTuple):
    tokens: Tensor
    hidden: Tensor  # of every row
    sampled_after: Tensor | None  # of those, the rows that the last tier samples after
    sampled: Tensor | None
    places: tuple[Tensor, ...] = ()  # those rows' slots, positions and closing slots


class ModelRunner:
    def __init__(
        self, model: Model, limits: EngineConfig, max_length: int, taps: Sequence[int] = (), for_mtp: bool = False
    ) -> None:
        self._model, self._collectives = model, model.collectives
        self._seats = Seats(model, limits, max_length)
        self._passes = GraphRunner(self._forward, self._seats)
        rows, device = max_step_tokens(limits), model.kernels.device
        # Layers change the residual in place, so streams that begin here are here at the end, for all graphs alike.
        self._shows_streams = for_mtp and model.residual_size > model.hidden_size
        held = rows if self._shows_streams or not model.has_embedding else 0
        self._incoming = torch.zeros(held, model.residual_size, device=device)
        # Every rank of a tier has the whole residual, so only the first taps it, and passes the taps on.
        self._taps = taps if self._collectives.is_first_rank else ()
        self._tapped = self._incoming.new_zeros(
            rows, len(self._taps), model.hidden_size, dtype=model.kernels.activation_dtype
        )
        # Under a split head, this rank's latest logits: a step that needs everyone's gathers them outside its graph.
        self._own_logits = self._incoming.new_zeros(
            (max_decode_tokens(limits), len(model.vocab_range)) if model.lm_head_is_sharded else 0
        )
        self.target_states = TargetStates(self._seats.last_sampled[:0], self._tapped[:0].flatten(1))

    def capture_graphs(self) -> None:
        """Record a whole decode step, from token ids to sampled ids."""
        self._passes.capture_graphs()

    def warm_up(self) -> None:
        for step in warm_up_steps(self._seats):
            self.launch(step)

    def launch(self, step: Step, steer: Callable[[Tensor], None] | None = None) -> Download | None:
        """Queue a step. The leader gets the sampled tokens and, if asked for, their log-probabilities, and
        the likeliest tokens' ids and log-probabilities. It brings `steer`, which edits a steered step's logits."""
        self._seats.prepare(step)
        inputs, queue = self._passes.prepare(step.spans, step.prefill)
        rows = inputs.rows
        tapped = [self._tapped[:rows]] if self._taps else []
        for each in (self._incoming[:rows], *tapped):
            self._collectives.recv(each)
        tokens, hidden, sampled_after, sampled, places = queue()
        if sampled_after is None or sampled is None:
            for each in (hidden, *tapped):
                self._collectives.send(each)
            return None
        real = sum(len(run.tokens) for run in step.spans)
        features = tapped[0].flatten(1) if tapped else self._incoming if self._shows_streams else hidden
        self.target_states = TargetStates(tokens[:real], features[:real])
        logprobs, again = None, step.steered or any(self._seats.needs_every_logit(run.slot) for run in step.spans)
        if again or step.logprobs is not None:
            logits = self._every_logit(sampled_after)
            if step.logprobs is not None and self._collectives.is_first_rank:
                logprobs = logits.log_softmax(1)
            if steer:
                steer(logits)
            if again:
                slots, positions, closing_slots = places
                sampled = self._seats.last_sampled[closing_slots] = self._seats.sample(logits, slots, positions)
        if not self._collectives.is_first_rank:
            return None
        if logprobs is None:
            return Download(sampled)
        best = logprobs.topk(min(step.logprobs or 0, logprobs.shape[1]))
        return Download(sampled, logprobs.gather(1, sampled[:, None].long())[:, 0], best.indices, best.values)

    def _forward(self, inputs: StepInputs) -> _Pass:
        model, batch = self._model, inputs.batch
        slots, positions, closing_slots = batch.slots, batch.positions, inputs.closing_slots
        tokens = self._seats.record_tokens(inputs)
        taps = list(zip(self._taps, self._tapped[: inputs.rows].unbind(1), strict=True))
        residual = model.embed(tokens) if model.has_embedding else self._incoming[: inputs.rows]
        if model.has_embedding and self._shows_streams:
            residual = self._incoming[: inputs.rows].copy_(residual)
        hidden = sampled_after = model.forward(residual, batch, taps, tokens=tokens)
        if not model.has_lm_head:
            return _Pass(tokens, hidden, None, None)
        if not batch.invariant:
            last_rows = batch.spans.sum(1) - 1
            sampled_after, slots, positions = hidden[last_rows], slots[last_rows], positions[last_rows]
            closing_slots = slots
        own = model.local_logits(sampled_after)
        if model.lm_head_is_sharded:
            self._own_logits[: len(own)] = own
        sampled = self._seats.last_sampled[closing_slots] = self._seats.sample_from_shares(own, slots, positions)
        return _Pass(tokens, hidden, sampled_after, sampled, (slots, positions, closing_slots))

    def _every_logit(self, hidden: Tensor) -> Tensor:
        """A whole head's are computed again, so that graphs need not keep what few requests want."""
        model = self._model
        return (
            model.gather_logits(self._own_logits[: len(hidden)]) if model.lm_head_is_sharded else model.logits(hidden)
        )
