"""The search for the best configs of tiled decode attention, and the check of those configs."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch, to_device
from tandem.kernels.ops.attention import cuda, kv_cache, tiled
from tandem.kernels.ops.attention.check import random_cache
from tandem.kernels.ops.attention.interface import CAUSAL, attention_splits
from tandem.kernels.ops.attention.tiled import AttentionShape, TiledConfig
from tandem.kernels.ops.check import KernelError, make_batch
from tandem.kernels.runtime.launch import Kernel, Launcher
from tandem.kernels.runtime.timing import Work
from tandem.kernels.tuning.matmul_search import Search, best_of
from tandem.kernels.tuning.trials import Trial, kernels_of, require_rows_close

_TIMED_CONTEXT, _TIMED_LAYERS = 32768, 4
_TIMED_TOKENS = 1, 4, 8, 16
_CHECKED_STEPS = 4  # In the check, each split has so many steps that the longest ring buffer wraps around.
_CHECKED_PAGES = 7
_SMALLEST = TiledConfig(4, 1, 2)


class AttentionGroup:
    """Attention layers of one shape. They are timed on their own caches, which are only read.

    Each of `sequences` sequences has `context` tokens. A trial without a config times `csrc/attention.cu`.
    """

    def __init__(
        self,
        launch: Launcher,
        shape: AttentionShape,
        caches: Sequence[Tensor],
        context: int = _TIMED_CONTEXT,
        sequences: int = 1,
    ) -> None:
        self.shape, self._launch, self._caches = shape, launch, caches[:_TIMED_LAYERS]
        self._context, self._sequences = context, sequences
        self._expected: dict[int, Tensor] = {}  # The key is the number of tokens.

    def kernels(self, config: TiledConfig) -> dict[Kernel, str]:
        """Return the config's kernels, and those that it is checked against."""
        queries, batch = self._one_token
        configs = config, _SMALLEST, None
        return kernels_of(lambda note: [self._attend(note, each, queries, self._caches[0], batch) for each in configs])

    def timed_work(self, trial: Trial) -> list[Work]:
        spans = [(slot, self._context, trial.tokens) for slot in range(self._sequences)]
        queries, batch = self._inputs(spans, len(self._caches[0]))
        attend = functools.partial(self._attend, self._launch, trial.config, queries)
        attend(self._caches[0], batch)  # The kernels cannot be loaded inside a graph.
        return [functools.partial(attend, cache, batch) for cache in self._caches]

    def check(self, config: TiledConfig) -> None:
        """Require the bits of the smallest config, whose result must be close to that of `csrc/attention.cu`.

        One span needs a second block, and the other is a single token.
        """
        tokens = 8 * config.tiles // self.shape.group + 1
        start = _CHECKED_STEPS * attention_splits(self.shape.kv_heads) * self.shape.keys - 1
        queries, batch = self._inputs([(0, start, tokens), (1, 70, 1)], _CHECKED_PAGES)

        def result(config: TiledConfig | None) -> Tensor:
            out = self._attend(self._launch, config, queries, self._checked_cache, batch)
            return out[:-1].view(-1, self.shape.size)

        if tokens not in self._expected:
            smallest = result(_SMALLEST)
            require_rows_close(smallest.float(), result(None).float())
            self._expected[tokens] = smallest
        if not result(config).equal(self._expected[tokens]):
            raise KernelError("its bits depend on the config")

    def _attend(
        self, launch: Callable[..., None], config: TiledConfig | None, queries: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        inputs, num_sms = (queries, cache, batch, self.shape.size**-0.5, CAUSAL), self._launch.num_sms
        return tiled.attend(launch, num_sms, config, *inputs) if config else cuda.attend(launch, num_sms, *inputs)

    def _inputs(self, spans: list[tuple[int, int, int]], pages: int) -> tuple[Tensor, Batch]:
        """Return queries and a batch for (slot, start, count) spans. The page table repeats after `pages` pages."""
        width = max(start + count for _, start, count in spans) // PAGE_TOKENS + 1
        page_table = (torch.arange(len(spans) * width, dtype=torch.int32) % pages).view(len(spans), width)
        batch, (group, kv_heads, size, _) = make_batch(spans, page_table, True), self.shape
        queries = torch.randn(len(batch.slots), group * kv_heads * size, generator=torch.Generator().manual_seed(0))
        return queries.half().to(self._launch.device), to_device(batch, self._launch.device)

    @functools.cached_property
    def _one_token(self) -> tuple[Tensor, Batch]:
        return self._inputs([(0, 0, 1)], 1)

    @functools.cached_property
    def _checked_cache(self) -> Tensor:
        name = next(name for name, kind in kv_cache.CACHE_TYPES.items() if kind.bits == self.shape.bits)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return random_cache(name, _CHECKED_PAGES, self.shape.kv_heads, self.shape.size).to(self._launch.device)


def attention_search(shape: AttentionShape, longest: int) -> Search:
    """Choose a config for each of a few lengths of a span, up to `longest` tokens."""
    chosen = []
    for tokens in (*(each for each in _TIMED_TOKENS if each < longest), longest):
        if best := best_of((yield [Trial(each, tokens) for each in attention_candidates(shape, tokens)])):
            chosen.append((tokens, best))
    return chosen


def attention_candidates(shape: AttentionShape, tokens: int) -> list[TiledConfig]:
    """Return the default config first. The others have as many tiles or half as many, and few or many stages."""
    configs = [default := shape.default_config(tokens)]
    for tiles in (default.tiles, -(-default.tiles // 2)):
        for warps in (4, 8, 16) if tiles >= 6 else (4, 8):
            each_depth = (shape.balanced(TiledConfig(warps, tiles, stages), tokens) for stages in (2, 3, 4, 6))
            fitting = list(filter(shape.fits, each_depth))
            configs += fitting[:1] + fitting[-1:]
    return list(dict.fromkeys(configs))
