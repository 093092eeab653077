"""Loads a plan's leader into the calling process, for benchmarks that look inside a step."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.cluster.config import ServerConfig
from tandem.cluster.flags.parser import flag_of, parse_command_line
from tandem.cluster.planning.gpu_specs import budgets_without_ray
from tandem.cluster.planning.models import Models
from tandem.placement.schema.plan import Plan
from tandem.workers.device.devices import bind_device, kernels_for, tune_kernels
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.kv_cache.page_pool import pages_for
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe
from tandem.workers.protocol.step import TokenSpan
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.startup import open_loader
from tandem.workers.sources.opening import open_checkpoint


def plan_from(flags: Sequence[str]) -> Plan:
    """Return the plan for these flags of `tandem serve`."""
    config = ServerConfig.parse(parse_command_line(flags).settings, flag_of)
    return Models(config).plan(budgets_without_ray(config, None))


def load_model(plan: Plan, rank: int = 0, collectives: Collectives | None = None) -> Model:
    """Load one rank's part of a plan that has one tier."""
    device = bind_device(plan.devices[plan.shards[rank].device], 1)
    kernels, target = kernels_for(device, 1), describe(open_checkpoint(plan.model))
    loader = open_loader(plan, plan.shards[rank], [target], kernels)
    kv_cache = KVCache(plan.engine_config, plan.ctx_size, kernels.device)
    model = Model(target, range(len(target.layers)), loader, collectives or Collectives(), kv_cache)
    tune_kernels(kernels, plan.engine_config.prefill_chunk)
    return model


def reply_logprobs(plan: Plan, model: Model, tokens: list[int], prompt_length: int) -> Tensor:
    """Prefill the prompt and decode the other tokens. Return the log-probabilities that follow each of those."""
    pages = torch.arange(pages_for(len(tokens)), dtype=torch.int32, device=model.kernels.device).repeat(2, 1)
    config, hidden = plan.engine_config, []
    # As in a server, the first token has its own step. Decode steps of any length give the same bits.
    starts = [
        0,
        *range(1, prompt_length, config.prefill_chunk),
        *range(prompt_length, len(tokens), 1 + config.draft_max),
    ]
    for start, stop in itertools.pairwise([*starts, len(tokens)]):
        inputs = StepInputs(stop - start, 1, stop - start, not 0 < start < prompt_length, pages, 1)
        inputs.fill([TokenSpan(0, start, tokens[start:stop])])
        hidden.append(model.forward(model.embed(inputs.tokens), inputs.batch))
    return model.logits(torch.cat(hidden)[prompt_length:]).log_softmax(1)


class NoOpCollectives(Collectives):
    """Lets the leader of a tier run without the other ranks. Collectives take no time, and results are meaningless."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan, self._rank, self._tier = plan, plan.leader, plan.tiers[-1].ranks

    def barrier(self, occasion: str) -> None:
        pass

    def all_reduce(self, tensor: Tensor, invariant: bool) -> Tensor:
        return tensor

    def choose_overlap(self, *arguments: object) -> None:
        pass

    def broadcast(self, tensor: Tensor) -> None:
        pass

    def _gather(self, held: Tensor) -> Sequence[Tensor]:
        return [held, *[torch.zeros_like(held)] * (len(self._tier) - 1)]
