"""What a device knows of each slot: its pages, its tokens, how it samples, and checkpoints of its state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.device.host_memory import pin
from tandem.workers.kv_cache.page_pool import pages_for
from tandem.workers.models.model import Model
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import PENDING_TOKEN, NewSequence, PageTableUpdate, Step
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import upload

# Each rank's best tokens. Beyond the top-k, this leaves room for ties at its edge, all of which the sampler keeps.
_SHORTLIST, _MOST_TOP_K = 128, 100


class Seats:
    """There is one slot more than `limits.parallel`, for padding."""

    def __init__(self, model: Model, limits: EngineConfig, max_length: int, more_state: Sequence[Tensor] = ()) -> None:
        self.engine_config, self.max_length, self._model = limits, max_length, model
        self.device = device = model.kernels.device
        slots = limits.parallel + 1
        self.page_table = torch.zeros(slots, pages_for(max_length), dtype=torch.int32, device=device)
        self.sampling: dict[int, SamplingParams] = {}
        self.last_sampled = torch.zeros(slots, dtype=torch.int32, device=device)
        self._sampler = SamplerState(
            float_params=torch.tensor([0.0, 1, 0, 0, 0, 1], device=device).repeat(slots, 1),
            int_params=torch.zeros(slots, 7, dtype=torch.int32, device=device),
            history=torch.zeros(slots, max_length, dtype=torch.int32, device=device),
        )
        self._unpenalised = self._sampler.float_params[:1, 3:].repeat(slots, 1)
        self._states = [*model.slot_states, *more_state]
        sizes = [state[0].nbytes for state in self._states]
        saved = pin(torch.zeros(limits.snapshots, sum(sizes), dtype=torch.uint8), device)
        self._saved = saved.split(sizes, 1) if sizes else ()

    def prepare(self, step: Step) -> None:
        for copy in step.copies:
            for state, saved in zip(self._states, self._saved, strict=True):
                own, kept = state[copy.slot].view(-1).view(torch.uint8), saved[copy.checkpoint]
                own.copy_(kept, non_blocking=True) if copy.restore else kept.copy_(own, non_blocking=True)
        for arrival in step.new_sequences:
            self._seat(arrival)
        self.grant(step.page_table_updates)

    def grant(self, grants: list[PageTableUpdate]) -> None:
        for grant in grants:
            upload(grant.pages, self.page_table[grant.slot, grant.first : grant.first + len(grant.pages)])

    def record_tokens(self, inputs: StepInputs) -> Tensor:
        """The rows' tokens, which go into the history."""
        slots = inputs.batch.slots
        tokens = torch.where(inputs.tokens == PENDING_TOKEN, self.last_sampled.index_select(0, slots), inputs.tokens)
        self._sampler.history[slots, inputs.batch.positions] = tokens
        return tokens

    def needs_every_logit(self, slot: int) -> bool:
        rule = self.sampling.get(slot, SamplingParams())
        return self._model.lm_head_is_sharded and rule.temperature > 0 and not 0 < rule.top_k <= _MOST_TOP_K

    def sample_from_shares(self, own: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """From each rank's logits, of which only its best travel. It is what `sample` would draw from them all,
        unless the slot `needs_every_logit`."""
        model, state = self._model, self._sampler
        if not model.lm_head_is_sharded:
            return self.sample(own, slots, positions)
        count, nowhere = min(_SHORTLIST, own.shape[1]), model.vocabulary_size
        offered = own.new_full((len(own), 2, _SHORTLIST), nowhere)  # A token's id is exact in float32.
        if count:
            first = model.vocab_range.start
            best, places = model.kernels.top_k(
                model.kernels.apply_penalties(own, first, slots, positions, state), count
            )
            offered[:, 0, :count], offered[:, 1, :count] = best, places + first
        values, tokens = model.collectives.all_gather(offered.flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1)
        logits = own.new_full((len(own), nowhere + 1), -torch.inf).scatter_(1, tokens.long(), values)
        logits[:, nowhere].fill_(-torch.inf)
        return self.sample(
            logits,
            slots,
            positions,
            replace(state, float_params=torch.cat([state.float_params[:, :3], self._unpenalised], 1)),
        )

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState | None = None) -> Tensor:
        """The tier's first rank draws for all, so that they cannot disagree."""
        model = self._model
        if model.collectives.is_first_rank:
            sampled = model.kernels.sample(logits, slots, positions, state or self._sampler)
        else:
            sampled = torch.empty_like(slots)
        model.collectives.broadcast(sampled)
        return sampled

    def _seat(self, arrival: NewSequence) -> None:
        s = self.sampling[arrival.slot] = arrival.sampling
        reals = [s.temperature, s.top_p, s.min_p, s.presence_penalty, s.frequency_penalty, s.repetition_penalty]
        counted_from = arrival.prompt_length if s.count_window is None else 0
        seed, windows = (s.seed & 0xFFFFFFFF, s.seed >> 32), (s.repeat_window, s.count_window or 0)
        integers = np.array([s.top_k, counted_from, *seed, *windows, s.temperature_last], np.uint32)
        upload(reals, self._sampler.float_params[arrival.slot])
        upload(integers.view(np.int32), self._sampler.int_params[arrival.slot])
        if arrival.known:
            upload(arrival.known, self._sampler.history[arrival.slot, : len(arrival.known)])
