"""What the drafters that read the target's features have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.base import Drafter
from tandem.workers.models.model import Model
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step, TokenSpan, max_step_tokens
from tandem.workers.runner.graph_runner import GraphRunner, warm_up_steps
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.runner.sampler import Seats


class HiddenStateDrafter(Drafter):
    """It mirrors the target's steps: the same slots, page numbers and checkpoints, so the prefix cache is its too.

    It stores keys and values for every row, drafts included. What a rejected row or its own drafting left there lies
    beyond the next anchor, and is overwritten before anything reads it. So nothing is ever rolled back.
    """

    _drafting: GraphRunner

    def __init__(
        self, model: Model, plan: Plan, input_size: int, token_ids: Tensor | None, state: Sequence[Tensor] = ()
    ) -> None:
        limits, kernels = plan.engine_config, model.kernels
        self._model, self._sampler = model, Seats(model, limits, plan.max_model_len, state)
        # A target's streams come neither normed nor scaled, and would overflow half precision.
        dtype = (
            torch.float32
            if model.residual_size > model.hidden_size and not limits.aux_layers
            else kernels.activation_dtype
        )
        self._features = torch.zeros(max_step_tokens(limits), input_size, dtype=dtype, device=kernels.device)
        self._storing = GraphRunner(lambda inputs: self._store_kv(inputs, self._features[: inputs.rows]), self._sampler)
        self._token_ids = None if token_ids is None else token_ids.to(kernels.device)

    def capture_graphs(self) -> None:
        self._storing.capture_graphs()
        self._drafting.capture_graphs()

    def warm_up(self) -> None:
        for step in warm_up_steps(self._sampler):
            self.on_step(step, TargetStates(self._sampler.last_sampled[:0], self._features[:0]))
        if self._sampler.max_length > 2:
            self._sampler.prepare(Step(True, [], [NewSequence(0, 1, SamplingParams())]))
            self.propose(DraftRequest([TokenSpan(0, 1, [0])], {0: 1}))

    def on_step(self, step: Step, seen: TargetStates) -> None:
        self._sampler.prepare(step)
        if step.spans:
            inputs, queue = self._storing.prepare(step.spans, step.prefill)
            for into, rows in zip((inputs.tokens, self._features), seen, strict=True):
                into[: len(rows)].copy_(rows, non_blocking=True)
            queue()

    def _store_kv(self, inputs: StepInputs, features: Tensor) -> None:
        raise NotImplementedError

    def _draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """From this rank's logits, as the request does: so under the target's noise, which goes by token id."""
        if self._token_ids is not None:
            everything = logits.new_full((len(logits), self._model.vocabulary_size), -torch.inf)
            logits = everything.index_copy_(1, self._token_ids, logits)
        return self._sampler.sample_from_shares(logits, slots, positions)
