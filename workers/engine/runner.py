"""Carries out steps on one rank's device."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.interface import SamplerState
from tandem.placement.plan import Limits
from tandem.workers.collectives import Collectives
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.pages import pages_for
from tandem.workers.engine.step import LATEST, Arrival, Run, Step, most_decode_rows
from tandem.workers.engine.transfers import Download, upload
from tandem.workers.models.model import Model


class _Pass(NamedTuple):
    hidden: Tensor  # the last tier keeps only the rows it samples after
    sampled: Tensor | None


class Runner:
    def __init__(self, model: Model, collectives: Collectives, limits: Limits, max_length: int) -> None:
        self._model, self._collectives, self._limits, self._max_length = model, collectives, limits, max_length
        self._device = device = model.kernels.device
        slots = limits.parallel + 1
        self._page_table = torch.zeros(slots, pages_for(max_length), dtype=torch.int32, device=device)
        self._latest = torch.zeros(slots, dtype=torch.int32, device=device)
        self._sampler = SamplerState(
            reals=torch.tensor([0.0, 1, 0, 0, 0, 1], device=device).repeat(slots, 1),
            integers=torch.zeros(slots, 4, dtype=torch.int32, device=device),
            history=torch.zeros(slots, max_length, dtype=torch.int32, device=device),
        )
        most_rows = 0 if model.embeds else max(limits.prefill_chunk, most_decode_rows(limits))
        self._incoming = torch.zeros(most_rows, model.width, device=device)
        self._graph_rows: list[int] = []
        self._graphs: dict[int, tuple[Inputs, Callable[[], _Pass]]] = {}

    def capture_graphs(self) -> None:
        """Record a whole decode step, from token ids to sampled ids, for each of a few row counts."""
        if self._device.type != "cuda":
            return
        most = most_decode_rows(self._limits)
        self._graph_rows = sorted({most, *(n for n in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if n < most)})
        pool = torch.cuda.graph_pool_handle()
        for rows in reversed(self._graph_rows):  # Smaller graphs fit in the memory of the first.
            inputs = self._inputs(rows, min(rows, self._limits.parallel), min(rows, 1 + self._limits.draft_max), True)
            inputs.fill([])
            self._forward(inputs)  # Compiling and loading kernels cannot be recorded.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                result = self._forward(inputs)
            self._graphs[rows] = inputs, _replay(graph, result)

    def warm_up(self) -> None:
        """Run short and long prefills, so that no request waits for a compiler. Every page is still unowned."""
        longest = min(self._limits.prefill_chunk, self._max_length) if self._device.type == "cuda" else 1
        for length in sorted({longest, *(n for n in (1, 9, 17, 33, 200) if n < longest)}):
            self.launch(Step(prefill=True, runs=[Run(0, 0, [0] * length)], logprobs=1))
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def launch(self, step: Step) -> Download | None:
        """Queue a step. The leader gets the sampled tokens and, if asked for, their log-probabilities, and
        the likeliest tokens' ids and log-probabilities."""
        for arrival in step.arrivals:
            self._seat(arrival)
        for grant in step.grants:
            upload(grant.pages, self._page_table[grant.slot, grant.first : grant.first + len(grant.pages)])
        lengths = [len(run.tokens) for run in step.runs]
        if self._graphs and not step.prefill:
            inputs, replay = self._graphs[self._graph_rows[bisect_left(self._graph_rows, sum(lengths))]]
        else:
            inputs, replay = self._inputs(sum(lengths), len(lengths), max(lengths), not step.prefill), None
        inputs.fill(step.runs)
        self._collectives.take_from_tier_before(self._incoming[: inputs.rows])
        hidden, sampled = replay() if replay else self._forward(inputs)
        if sampled is None:
            self._collectives.pass_to_next_tier(hidden)
            return None
        # Computed again, so that graphs need not keep logits that few requests want.
        logits = None if step.logprobs is None else self._model.logits(hidden)
        if not self._collectives.leads:
            return None
        if logits is None:
            return Download(sampled)
        logprobs = logits.log_softmax(1)
        best = logprobs.topk(min(step.logprobs or 0, logprobs.shape[1]))
        return Download(sampled, logprobs.gather(1, sampled[:, None].long())[:, 0], best.indices, best.values)

    def _inputs(self, rows: int, sequences: int, longest: int, invariant: bool) -> Inputs:
        return Inputs(rows, sequences, longest, invariant, self._page_table, spare_slot=self._limits.parallel)

    def _seat(self, arrival: Arrival) -> None:
        s = arrival.sampling
        reals = [s.temperature, s.top_p, s.min_p, s.presence_penalty, s.frequency_penalty, s.repetition_penalty]
        integers = np.array([s.top_k, arrival.prompt_length, s.seed & 0xFFFFFFFF, s.seed >> 32], np.uint32)
        upload(reals, self._sampler.reals[arrival.slot])
        upload(integers.view(np.int32), self._sampler.integers[arrival.slot])
        if arrival.known:
            upload(arrival.known, self._sampler.history[arrival.slot, : len(arrival.known)])

    def _forward(self, inputs: Inputs) -> _Pass:
        model, batch = self._model, inputs.batch
        slots, positions, closing_slots = batch.slots, batch.positions, inputs.closing_slots
        tokens = torch.where(inputs.tokens == LATEST, self._latest.index_select(0, slots), inputs.tokens)
        self._sampler.history[slots, positions] = tokens
        hidden = model.run_layers(model.embed(tokens) if model.embeds else self._incoming[: inputs.rows], batch)
        if not model.predicts:
            return _Pass(hidden, None)
        if not batch.invariant:
            last_rows = batch.spans.sum(1) - 1
            hidden, slots, positions = hidden[last_rows], slots[last_rows], positions[last_rows]
            closing_slots = slots
        logits = model.logits(hidden)
        if self._collectives.leads:
            sampled = model.kernels.sample(logits, slots, positions, self._sampler)
        else:
            sampled = torch.empty_like(slots)
        self._collectives.spread(sampled)
        self._latest[closing_slots] = sampled
        return _Pass(hidden, sampled)


def _replay(graph: torch.cuda.CUDAGraph, result: _Pass) -> Callable[[], _Pass]:
    def replay() -> _Pass:
        graph.replay()
        return result

    return replay
