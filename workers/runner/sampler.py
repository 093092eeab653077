"""The sampler, which keeps each slot's sampling parameters and token history on the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.workers.models.model import Model
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import PENDING_TOKEN, NewSequence
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import upload

# With a sharded LM head, each rank contributes this many of its best tokens. The margin over the largest top-k
# leaves room for ties at its edge, all of which the sampler keeps.
_CANDIDATES, _MAX_TOP_K = 128, 100


class Sampler:
    """Samples for all ranks of a tier. Its tensors have an extra slot for padding tokens."""

    def __init__(self, model: Model, slots: int, max_length: int) -> None:
        self._model, device = model, model.kernels.device
        self.params: dict[int, SamplingParams] = {}
        self.last_sampled = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self._state = SamplerState(
            float_params=torch.tensor([0.0, 1, 0, 0, 0, 1], device=device).repeat(slots + 1, 1),
            int_params=torch.zeros(slots + 1, 7, dtype=torch.int32, device=device),
            history=torch.zeros(slots + 1, max_length, dtype=torch.int32, device=device),
        )
        self._no_penalties = self._state.float_params[:1, 3:].repeat(slots + 1, 1)

    def add_sequences(self, sequences: list[NewSequence]) -> None:
        for new in sequences:
            p = self.params[new.slot] = new.sampling
            floats = [p.temperature, p.top_p, p.min_p, p.presence_penalty, p.frequency_penalty, p.repetition_penalty]
            count_from = new.prompt_length if p.count_window is None else 0
            seed, windows = (p.seed & 0xFFFFFFFF, p.seed >> 32), (p.repeat_window, p.count_window or 0)
            ints = np.array([p.top_k, count_from, *seed, *windows, p.temperature_last], np.uint32)
            upload(floats, self._state.float_params[new.slot])
            upload(ints.view(np.int32), self._state.int_params[new.slot])
            if new.cached_tokens:
                upload(new.cached_tokens, self._state.history[new.slot, : len(new.cached_tokens)])

    def record_tokens(self, inputs: StepInputs) -> Tensor:
        """Return a step's tokens with each `PENDING_TOKEN` resolved, and write them to the history."""
        slots = inputs.batch.slots
        tokens = torch.where(inputs.tokens == PENDING_TOKEN, self.last_sampled.index_select(0, slots), inputs.tokens)
        self._state.history[slots, inputs.batch.positions] = tokens
        return tokens

    def penalise(self, slot: int, position: int, logits: Tensor, params: SamplingParams) -> None:
        """Apply penalties that `sample` will not, in place. The rows are a slot's, from `position` on."""
        rows = [[slot] * len(logits), range(position, position + len(logits))]
        slots, positions = upload(np.array(rows), self.last_sampled.new_empty(2, len(logits)))
        float_params = self._state.float_params.clone()
        upload([params.presence_penalty, params.frequency_penalty, params.repetition_penalty], float_params[slot, 3:])
        state = replace(self._state, float_params=float_params)
        logits.copy_(self._model.kernels.apply_penalties(logits, 0, slots, positions, state))

    def needs_full_logits(self, slot: int) -> bool:
        """Return whether the slot may sample a token that is not among the candidates of `sample_local`."""
        params = self.params.get(slot, SamplingParams())
        return self._model.lm_head_is_sharded and params.temperature > 0 and not 0 < params.top_k <= _MAX_TOP_K

    def sample_local(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Sample from the logits of each rank's part of the vocabulary, gathering only the best candidates.

        The result equals that of `sample` on the full logits, unless the slot `needs_full_logits`.
        """
        model, kernels, state = self._model, self._model.kernels, self._state
        if not model.lm_head_is_sharded:
            return self.sample(logits, slots, positions)
        count, no_token = min(_CANDIDATES, logits.shape[1]), model.vocabulary_size
        candidates = logits.new_full((len(logits), 2, _CANDIDATES), no_token)  # A token id is exact in float32.
        if count:
            first = model.vocab_range.start
            best, indices = kernels.top_k(kernels.apply_penalties(logits, first, slots, positions, state), count)
            candidates[:, 0, :count], candidates[:, 1, :count] = best, indices + first
        values, tokens = model.collectives.all_gather(candidates.flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1)
        sparse = logits.new_full((len(logits), no_token + 1), -torch.inf).scatter_(1, tokens.long(), values)
        sparse[:, no_token].fill_(-torch.inf)
        float_params = torch.cat([state.float_params[:, :3], self._no_penalties], 1)  # The penalties have been applied.
        return self.sample(sparse, slots, positions, replace(state, float_params=float_params))

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState | None = None) -> Tensor:
        """Sample from the full logits. The tier's first rank broadcasts its result, so the ranks cannot disagree."""
        model = self._model
        if model.collectives.is_first_rank:
            sampled = model.kernels.sample(logits, slots, positions, state or self._state)
        else:
            sampled = torch.empty_like(slots)
        model.collectives.broadcast(sampled)
        return sampled
