"""Which configs to try for the experts' products, and how they are checked and timed."""

import functools
import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.check import KernelError
from tandem.kernels.ops.matmul.config import MatmulConfig
from tandem.kernels.ops.moe.expert_matmul import FEW_TOKENS, ExpertMatmul, Jobs, assign_jobs
from tandem.kernels.runtime.launch import Kernel, Launcher
from tandem.kernels.runtime.timing import Work
from tandem.kernels.tuning.matmul_search import Search, best_of, of_best_order
from tandem.kernels.tuning.trials import Trial, kernels_of, require_rows_close

_VERIFIED_ROWS, _BATCH_ROWS, _MOST_PREFILL_ROWS = 5, 32, 2048
_CHECKED_ROWS, _ROWS_OF_THE_LAST_EXPERT = 37, 3  # The first expert has over half of the largest job.


class ExpertGroup:
    """Layers' products of one shape and layout. A row takes `chosen` experts."""

    def __init__(self, launch: Launcher, alike: Sequence[ExpertMatmul], chosen: int) -> None:
        self.first, self._alike, self._launch = alike[0], alike, launch
        self._held = self.first.experts.held
        self._chosen = min(chosen, len(self._held))
        self._outputs: dict[int, Tensor] = {}  # by the count of splits

    def kernels(self, config: MatmulConfig) -> dict[Kernel, str]:
        nobody = self._checked_lines.new_empty(1, dtype=torch.int32)
        return kernels_of(lambda note: self.first(note, config, self._checked_lines[:1], Jobs(nobody, nobody, 1)))

    def products(self, trial: Trial) -> list[Work]:
        config, rows = trial
        assert config
        scores = torch.rand(rows, len(self._held), generator=torch.Generator().manual_seed(0))
        jobs = self._deal(scores.topk(self._chosen).indices, config)
        count = rows if self.first.gated else jobs.pairs
        lines = self._checked_lines.repeat(-(-count // _CHECKED_ROWS), 1)[:count]
        timed = self._alike[: 12 if config.kind == "few" else 2]
        return [functools.partial(product, self._launch, config, lines, jobs) for product in timed]

    def check(self, config: MatmulConfig) -> None:
        """Close to the default, which the start-up check has verified; and the bits of the others of its order."""
        out = self._checked_output(config)
        require_rows_close(out, self._expected)
        if config.kind == "few" and not out.equal(self._outputs.setdefault(config.splits, out)):
            raise KernelError("its bits depend on the batch or on the config")

    def _checked_output(self, config: MatmulConfig) -> Tensor:
        choices = torch.zeros(_CHECKED_ROWS, 1)
        choices[:_ROWS_OF_THE_LAST_EXPERT] = len(self._held) - 1
        return self.first(self._launch, config, self._checked_lines, self._deal(choices, config)).float()

    def _deal(self, among_held: Tensor, config: MatmulConfig) -> Jobs:
        choices = (among_held + self._held.start).to(self._launch.device, torch.int32)
        return assign_jobs(self._launch, choices, self._held, 8 * config.octets)

    @functools.cached_property
    def _checked_lines(self) -> Tensor:
        x = torch.randn(_CHECKED_ROWS, self.first.matrix.columns, generator=torch.Generator().manual_seed(0))
        return (x / 2).half().to(self._launch.device)

    @functools.cached_property
    def _expected(self) -> Tensor:
        return self._checked_output(self.first.default_config(1, few=True))


def few_search(launch: Launcher, product: ExpertMatmul) -> Search:
    """First the splits, which then hold for every batch."""
    usual = product.default_config(1, few=True)
    best = best_of((yield _trials(product, [usual, *(usual._replace(ring=ring) for ring in launch.rings)], 1)))
    if best is None:
        return []
    orders = [best._replace(splits=splits) for splits in (1, 2, 4) if splits <= product.pieces]
    configs = [best, *(each for order in orders for each in few_candidates(product, order))]
    times = yield [*_trials(product, configs, 1), *_trials(product, configs, _VERIFIED_ROWS)]
    if (best := of_best_order(times)) is None:
        return []
    own = {trial: took for trial, took in times.items() if trial.config and trial.config.order == best.order}
    several = best_of({trial: took for trial, took in own.items() if trial.tokens == _VERIFIED_ROWS})
    plain = product.default_config(_BATCH_ROWS, True, best.splits)._replace(ring=best.ring)
    batch = best_of((yield _trials(product, [plain, *few_candidates(product, plain)], _BATCH_ROWS)))
    return [(2, best), (8, several), (sys.maxsize, batch)] if batch else []


def few_candidates(product: ExpertMatmul, like: MatmulConfig) -> list[MatmulConfig]:
    turns = -(-product.pieces // like.splits)
    sizes = [(warps, min(stages, turns)) for warps in (2, 4, 8) if warps >= 2 * like.splits for stages in (2, 3, 6)]
    return [like._replace(warps=warps, stages=stages) for warps, stages in dict.fromkeys(sizes)]


def many_search(product: ExpertMatmul, most_tokens: int) -> Search:
    rows = min(max(most_tokens, FEW_TOKENS), _MOST_PREFILL_ROWS)
    return [(sys.maxsize, best_of((yield _trials(product, many_candidates(product), rows))))]


def many_candidates(product: ExpertMatmul) -> list[MatmulConfig]:
    usual = product.default_config(FEW_TOKENS, few=False)
    return [usual, *(usual._replace(warps=warps, stages=stages) for warps in (4, 8) for stages in (2, 3))]


def _trials(product: ExpertMatmul, configs: Iterable[MatmulConfig], rows: int) -> list[Trial]:
    return [Trial(each, rows) for each in dict.fromkeys(configs) if product.fits(each)]
