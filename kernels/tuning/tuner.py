"""Chooses the configs of matrices and attention layers by timing them once on the GPU in use."""

import functools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tandem.kernels.ops.attention.tiled import AttentionLayer, AttentionShape, TiledChoices, TiledConfig
from tandem.kernels.ops.check import KernelError
from tandem.kernels.ops.matmul.config import MatmulConfig
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.ops.moe.expert_matmul import ExpertMatmul
from tandem.kernels.ops.moe.interface import LocalExperts
from tandem.kernels.runtime import cache
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.runtime.timing import GpuTimer
from tandem.kernels.tuning.attention_search import AttentionGroup, attention_search
from tandem.kernels.tuning.matmul_search import Choices, Search, decode_search, prefill_search, run_searches
from tandem.kernels.tuning.moe_search import ExpertGroup, few_search, many_search
from tandem.kernels.tuning.trials import Benchmark, Config, MatrixGroup, Tunable, rows_of

log = logging.getLogger(__name__)

# Each stage must end by this fraction of the time limit. It gets at least `_MIN_SHARE`, however late it begins.
_FEW_END, _MANY_END, _DECODE_END, _MIN_SHARE = 0.25, 0.3, 0.7, 0.15
_MAX_ROWS = 300_000  # This exceeds every vocabulary. A taller matrix's outputs would not fit the scratch memory.
_PREFILL_ROWS = 5120  # Prefill is timed on this many rows, for the same reason.

Member = TypeVar("Member")
MoELayers = Sequence[tuple[LocalExperts[CudaMatrix], int]]
Begin = Callable[[Sequence[Member]], tuple[Tunable, Search]]


class Tuner:
    """`setting` names the GPU, driver and code. A choice never changes once it is stored under that name."""

    def __init__(self, launch: Launcher, setting: str, seconds: float, timer: Callable[[], GpuTimer]) -> None:
        self._launch, self._setting, self._seconds, self._timer = launch, setting, seconds, timer

    def tune(
        self,
        matrices: Iterable[CudaMatrix],
        prefill_tokens: int,
        moe_layers: MoELayers = (),
        attention_layers: Sequence[AttentionLayer] = (),
    ) -> dict[AttentionShape, TiledChoices]:
        """Set the configs of the matrices and experts, and return those of the attention layers.

        `moe_layers` holds each layer's experts and its top-k.
        """
        self._matrices, self._started = [each for each in matrices if each.rows <= _MAX_ROWS], time.monotonic()
        with self._launch.temporary_modules():
            chosen = [*self._tune_experts(moe_layers, prefill_tokens), *self._tune_matrices(prefill_tokens)]
            attention = self._tune_attention(attention_layers)
        self._report()
        for group, matrix in chosen:  # The kernels are loaded now, so that no request waits for one.
            for _, config in [*matrix.decode_choices, *matrix.prefill_choices]:
                for kernel, signature in group.kernels(config).items() if config else ():
                    self._launch.load(kernel, signature)
        return attention

    def _tune_attention(self, layers: Sequence[AttentionLayer]) -> dict[AttentionShape, TiledChoices]:
        shapes = defaultdict(list)
        for layer in layers:
            shapes[repr((layer.shape, layer.longest))].append(layer)

        def begin(alike: Sequence[AttentionLayer]) -> tuple[Tunable, Search]:
            shape, _, longest = alike[0]
            return AttentionGroup(self._launch, shape, [each.cache for each in alike]), attention_search(shape, longest)

        return {layer.shape: choices for layer, choices in self._choose("attention", shapes, begin, 1, TiledConfig)}

    def _tune_experts(self, moe_layers: MoELayers, prefill_tokens: int) -> list[tuple[Tunable, CudaMatrix]]:
        shapes, top_k = defaultdict(list), min((count for _, count in moe_layers), default=0)
        for matmul in (ExpertMatmul(experts, gated) for experts, _ in moe_layers for gated in (True, False)):
            shapes[repr((matmul.shape, top_k))].append(matmul)

        def few(alike: Sequence[ExpertMatmul]) -> tuple[Tunable, Search]:
            return ExpertGroup(self._launch, alike, top_k), few_search(self._launch, alike[0])

        def many(alike: Sequence[ExpertMatmul]) -> tuple[Tunable, Search]:
            return ExpertGroup(self._launch, alike, top_k), many_search(alike[0], prefill_tokens)

        for matmul, choices in self._choose("few", shapes, few, _FEW_END):
            matmul.matrix.decode_choices = choices
        for matmul, choices in self._choose(f"many {prefill_tokens}", shapes, many, _MANY_END):
            matmul.matrix.prefill_choices = choices
        return [(ExpertGroup(self._launch, alike, top_k), alike[0].matrix) for alike in shapes.values()]

    def _tune_matrices(self, prefill_tokens: int) -> list[tuple[Tunable, CudaMatrix]]:
        found = defaultdict(list)
        for matrix in self._matrices:
            layouts = [(part.layout, part.rows) for part in matrix.parts]
            found[repr((layouts, matrix.columns, matrix.interleaved, matrix.gelu, matrix.suits_lean))].append(matrix)
        # The shapes with the most bytes come first, in case time runs out.
        shapes = dict(sorted(found.items(), key=lambda item: (-len(item[1]) * item[1][0].bytes, item[0])))

        def decode(alike: Sequence[CudaMatrix]) -> tuple[Tunable, Search]:
            return MatrixGroup(self._launch, alike), decode_search(self._launch, alike[0])

        def prefill(alike: Sequence[CudaMatrix]) -> tuple[Tunable, Search]:
            group = MatrixGroup(self._launch, [self._top_of(each) for each in alike[:2]])
            return group, prefill_search(group.first, alike[0].decode_config(prefill_tokens), prefill_tokens)

        for matrix, choices in self._choose("decode", shapes, decode, _DECODE_END):
            matrix.decode_choices = choices
        for matrix, choices in self._choose(f"prefill {prefill_tokens}", shapes, prefill, 1):
            matrix.prefill_choices = choices
        return [(MatrixGroup(self._launch, alike), alike[0]) for alike in shapes.values()]

    @functools.cached_property
    def _bench(self) -> Benchmark:
        log.warning("Timing kernels on this GPU, once, for about %.0f s.", self._seconds)
        return Benchmark(self._launch, self._matrices, self._timer())

    def _choose(
        self,
        purpose: str,
        shapes: dict[str, list[Member]],
        begin: Begin[Member],
        end: float,
        kind: Callable[..., Config] = MatmulConfig,
    ) -> list[tuple[Member, Choices]]:
        deadline = max(self._started + end * self._seconds, time.monotonic() + _MIN_SHARE * self._seconds)
        keys = {shape: repr((purpose, shape, self._seconds, self._setting)) for shape in shapes}
        new = {shape: begin(shapes[shape]) for shape in shapes if cache.stored("tuned", keys[shape]) is None}
        try:
            chosen = run_searches(self._bench, dict(new.values()), deadline) if new else {}
        except RuntimeError as error:
            for shape in new:
                cache.store("tuned", keys[shape], b"[]")
            try:
                self._launch.synchronize()
            except RuntimeError:
                raise KernelError(f"a kernel faulted in tuning; the next start skips it: {error}") from error
            log.warning("The kernels could not be timed, so they keep their defaults: %s", error)
        else:
            for shape, (group, _) in new.items():
                cache.store("tuned", keys[shape], json.dumps(chosen[group]).encode())
        # The choices are read back, because a process on another GPU of this kind may have stored its own first.
        stored = {shape: _parsed(cache.stored("tuned", key) or b"[]", kind) for shape, key in keys.items()}
        return [(member, stored[shape]) for shape, alike in shapes.items() for member in alike]

    def _top_of(self, matrix: CudaMatrix) -> CudaMatrix:
        """Return a matrix of about `_PREFILL_ROWS` rows, which takes a proportional share of each part."""
        counts = [16 * -(-len(part.data) * _PREFILL_ROWS // matrix.rows) for part in matrix.parts]
        parts = [rows_of(part, 0, count) for part, count in zip(matrix.parts, counts, strict=True)]
        return CudaMatrix(self._launch, parts, matrix.interleaved, matrix.gelu)

    def _report(self) -> None:
        if "_bench" in vars(self) and (failures := self._bench.failures):
            (_, config), reason = next(iter(failures.items()))
            log.warning("%d kernel variants are left out. The first is %s: %s", len(failures), config, reason)


def _parsed(stored: bytes, kind: Callable[..., Config]) -> Choices:
    return [(tokens, fields and kind(*fields)) for tokens, fields in json.loads(stored)]
