"""A plan's leader in this very process, for benchmarks that look inside a step."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.cluster.config import ServerConfig
from tandem.cluster.described_gpus import offers_without_ray
from tandem.cluster.flags.reading import flag_of, read
from tandem.cluster.models import Models
from tandem.placement.plan import Plan
from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.collectives import Collectives
from tandem.workers.devices import bind, kernels_for, tune_kernels
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.pages import pages_for
from tandem.workers.engine.startup import open_loader
from tandem.workers.engine.step import Run
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe


def plan_from(flags: Sequence[str]) -> Plan:
    """The flags are those of `tandem serve`."""
    config = ServerConfig.parse(read(flags).settings, flag_of)
    return Models(config).plan(offers_without_ray(config, None))


def load_model(plan: Plan) -> Model:
    """Load the whole model of a plan that has one rank."""
    kernels, target = kernels_for(bind(plan.devices[0], 1), 1), describe(open_checkpoint(plan.model))
    loader = open_loader(plan, plan.shards[0], [target], kernels)
    model = Model(target, range(len(target.layers)), loader, Collectives())
    tune_kernels(kernels, plan.limits.prefill_chunk)
    return model


def reply_logprobs(plan: Plan, model: Model, tokens: list[int], prompt_length: int) -> Tensor:
    """Prefill the prompt and decode the other tokens. Return the log-probabilities that follow each of those."""
    pages = torch.arange(pages_for(len(tokens)), dtype=torch.int32, device=model.kernels.device).repeat(2, 1)
    chunk, run = plan.limits.prefill_chunk, 1 + plan.limits.draft_max  # Every length of run gives the same bits.
    starts, hidden = [*range(0, prompt_length, chunk), *range(prompt_length, len(tokens), run)], []
    for start, stop in itertools.pairwise([*starts, len(tokens)]):
        inputs = Inputs(stop - start, 1, stop - start, start >= prompt_length, pages, 1)
        inputs.fill([Run(0, start, tokens[start:stop])])
        hidden.append(model.run_layers(model.embed(inputs.tokens), inputs.batch))
    return model.logits(torch.cat(hidden)[prompt_length:]).log_softmax(1)


class Unanswered(Collectives):
    """The leader of a single tier whose other ranks do not exist: exchanges are free, and results meaningless."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan, self._rank, self._tier = plan, plan.leader, plan.tiers[-1].ranks

    def meet(self, occasion: str) -> None:
        pass

    def sum(self, term: Tensor, invariant: bool) -> Tensor:
        return term

    def spread(self, tensor: Tensor) -> None:
        pass

    def _gather(self, held: Tensor) -> Sequence[Tensor]:
        return [held, *[torch.zeros_like(held)] * (len(self._tier) - 1)]
