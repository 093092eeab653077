"""The base class of the drafters that read the target's hidden states."""

import torch
from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.base import Drafter
from tandem.workers.models.model import Model
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step, TokenSpan, max_step_tokens
from tandem.workers.runner.graph_runner import GraphRunner, warm_up_steps
from tandem.workers.runner.host_cache import HostCache
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.runner.sampler import Sampler
from tandem.workers.runner.slots import PageTable
from tandem.workers.runner.transfers import Download


class HiddenStateDrafter(Drafter):
    """Mirrors the target's steps with the same slots, page numbers and snapshots, so it shares the prefix cache.

    It stores KV entries for every token that the target runs. Those of rejected tokens and of its own drafting lie
    past the last accepted token, and are overwritten before anything reads them. So it never has to roll back.
    """

    def __init__(self, model: Model, plan: Plan, input_size: int, token_ids: Tensor | None, stride: int) -> None:
        """`token_ids` lists the tokens of a reduced draft vocabulary. `_draft` gets `stride` tokens per sequence."""
        config, device = plan.engine_config, model.kernels.device
        self._model, self._config = model, config
        self._page_table = table = PageTable(config.parallel, plan.max_model_len, device)
        self._sampler = Sampler(model, config.parallel, plan.max_model_len)
        self.host_cache = HostCache(model.kv_cache)
        # The target's residual streams are neither normalised nor scaled, so they would overflow half precision.
        reads_streams = model.residual_size > model.hidden_size and not config.aux_layers
        dtype = torch.float32 if reads_streams else model.kernels.activation_dtype
        self._target_hidden = hidden = torch.zeros(max_step_tokens(config), input_size, dtype=dtype, device=device)
        self._store_graphs = GraphRunner(lambda step: self._store_kv(step, hidden[: step.num_tokens]), config, table)
        self._draft_graphs = GraphRunner(self._draft, config, table, stride)
        self._token_ids = None if token_ids is None else token_ids.to(device)

    def capture_graphs(self) -> None:
        self._store_graphs.capture()
        self._draft_graphs.capture()

    def warm_up(self) -> None:
        for step in warm_up_steps(self._config, self._page_table):
            self.on_step(step, TargetStates(self._sampler.last_sampled[:0], self._target_hidden[:0]))
        if self._page_table.max_length > 2:
            self._sampler.add_sequences([NewSequence(0, 1, SamplingParams())])
            self.propose(DraftRequest([TokenSpan(0, 1, [0])], {0: 1}))
        self.host_cache.warm_up()

    def on_step(self, step: Step, states: TargetStates) -> None:
        for part, rows in step.parts():
            self._follow(part, TargetStates(*(each[rows] for each in states)))

    def _follow(self, step: Step, states: TargetStates) -> None:
        self.host_cache.apply(step)
        self._sampler.add_sequences(step.new_sequences)
        self._page_table.update(step.page_table_updates)
        if step.spans:
            inputs = self._store_graphs.prepare(step.spans, step.prefill)
            for buffer, values in zip((inputs.tokens, self._target_hidden), states, strict=True):
                buffer[: len(values)].copy_(values, non_blocking=True)
            self._store_graphs.run(inputs)

    def _store_kv(self, inputs: StepInputs, target_hidden: Tensor) -> None:
        """Write the drafter's KV entries for the tokens of a target step."""
        raise NotImplementedError

    def _draft(self, inputs: StepInputs) -> tuple[Tensor, ...]:
        """Run one forward pass of drafting, and return the tensors that the host needs."""
        raise NotImplementedError

    def _launch_draft(self, spans: list[TokenSpan], graphs: GraphRunner[tuple[Tensor, ...]] | None = None) -> Download:
        self.host_cache.join()
        graphs = graphs or self._draft_graphs
        return Download(*graphs.run(graphs.prepare(spans)))

    def _sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Sample with the request's parameters and seed, so that each token id gets the target's Gumbel noise."""
        if self._token_ids is not None:
            full = logits.new_full((len(logits), self._model.vocabulary_size), -torch.inf)
            logits = full.index_copy_(1, self._token_ids, logits)
        return self._sampler.sample_local(logits, slots, positions)
