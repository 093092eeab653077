"""What the drafters that read the target's features have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.placement.plan import Plan
from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.passes import Passes, warm_up_steps
from tandem.workers.engine.runner import Seen
from tandem.workers.engine.seats import Seats
from tandem.workers.engine.step import Arrival, Ask, Run, Step, most_rows
from tandem.workers.messages import Sampling
from tandem.workers.models.model import Model


class Follower(Drafter):
    """It mirrors the target's steps: the same slots, page numbers and checkpoints, so the prefix cache is its too.

    It stores keys and values for every row, drafts included. What a rejected row or its own drafting left there lies
    beyond the next anchor, and is overwritten before anything reads it. So nothing is ever rolled back.
    """

    _drafting: Passes

    def __init__(
        self, model: Model, plan: Plan, feature_width: int, token_ids: Tensor | None, state: Sequence[Tensor] = ()
    ) -> None:
        limits, kernels = plan.limits, model.kernels
        self._model, self._seats = model, Seats(model, limits, plan.max_model_len, state)
        # A target's streams come neither normed nor scaled, and would overflow half precision.
        dtype = torch.float32 if model.residual_width > model.width and not limits.taps else kernels.activation_dtype
        self._features = torch.zeros(most_rows(limits), feature_width, dtype=dtype, device=kernels.device)
        self._storing = Passes(lambda inputs: self._store(inputs, self._features[: inputs.rows]), self._seats)
        self._token_ids = None if token_ids is None else token_ids.to(kernels.device)

    def capture_graphs(self) -> None:
        self._storing.capture_graphs()
        self._drafting.capture_graphs()

    def warm_up(self) -> None:
        for step in warm_up_steps(self._seats):
            self.follow(step, Seen(self._seats.latest[:0], self._features[:0]))
        if self._seats.max_length > 2:
            self._seats.prepare(Step(True, [], [Arrival(0, 1, Sampling())]))
            self.propose(Ask([Run(0, 1, [0])], {0: 1}))

    def follow(self, step: Step, seen: Seen) -> None:
        self._seats.prepare(step)
        if step.runs:
            inputs, queue = self._storing.prepare(step.runs, step.prefill)
            for into, rows in zip((inputs.tokens, self._features), seen, strict=True):
                into[: len(rows)].copy_(rows, non_blocking=True)
            queue()

    def _store(self, inputs: Inputs, features: Tensor) -> None:
        raise NotImplementedError

    def _draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """From this rank's logits, as the request does: so under the target's noise, which goes by token id."""
        if self._token_ids is not None:
            everything = logits.new_full((len(logits), self._model.vocabulary_size), -torch.inf)
            logits = everything.index_copy_(1, self._token_ids, logits)
        return self._seats.sample_from_shares(logits, slots, positions)
