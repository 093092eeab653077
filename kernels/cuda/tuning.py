"""Chooses each matrix's tilings by timing them on the card in use, once."""

import functools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tandem.kernels import cache
from tandem.kernels.check import KernelError
from tandem.kernels.cuda.launch import Launcher
from tandem.kernels.cuda.matmul import Choices, Matrix
from tandem.kernels.cuda.searches import Search, decode_search, prefill_search, run_searches
from tandem.kernels.cuda.tilings import Tiling
from tandem.kernels.cuda.timing import Stopwatch
from tandem.kernels.cuda.trials import Bench, Group, rows_of

log = logging.getLogger(__name__)

_DECODE_SHARE = 0.7  # of the time, so that prefill has some
_MOST_ROWS = 300_000  # Above every vocabulary. The outputs of anything taller would not fit the scratch.
_PREFILL_ROWS = 5120  # Prefill is timed on so many, for the same reason.

Shapes = dict[str, list[Matrix]]


class Tuner:
    """`setting` names the card, driver and code. A choice, once stored under it, never changes."""

    def __init__(self, launch: Launcher, setting: str, seconds: float, stopwatch: Callable[[], Stopwatch]) -> None:
        self._launch, self._setting, self._seconds, self._stopwatch = launch, setting, seconds, stopwatch

    def tune(self, matrices: Iterable[Matrix], prefill_tokens: int) -> None:
        self._matrices, self._started = [each for each in matrices if each.rows <= _MOST_ROWS], time.monotonic()
        found = defaultdict(list)
        for matrix in self._matrices:
            layouts = [(part.layout, part.rows) for part in matrix.parts]
            found[repr((layouts, matrix.columns, matrix.interleaved, matrix.gelu, matrix.suits_lean))].append(matrix)
        # The heaviest first, in case time runs out.
        shapes = dict(sorted(found.items(), key=lambda item: (-len(item[1]) * item[1][0].bytes, item[0])))

        def decode(alike: Sequence[Matrix]) -> tuple[Group, Search]:
            return Group(self._launch, alike), decode_search(self._launch, alike[0])

        def prefill(alike: Sequence[Matrix]) -> tuple[Group, Search]:
            group = Group(self._launch, [self._top_of(each) for each in alike[:2]])
            return group, prefill_search(group.first, alike[0].decode_tiling(prefill_tokens), prefill_tokens)

        with self._launch.for_a_while():
            for shape, choices in self._choose("decode", shapes, decode, _DECODE_SHARE).items():
                for matrix in shapes[shape]:
                    matrix.decode_choices = choices
            for shape, choices in self._choose(f"prefill {prefill_tokens}", shapes, prefill, 1).items():
                for matrix in shapes[shape]:
                    matrix.prefill_choices = choices
        self._report()
        for alike in shapes.values():  # So that no request waits for a kernel.
            group = Group(self._launch, alike)
            for _, tiling in [*group.first.decode_choices, *group.first.prefill_choices]:
                for kernel, signature in group.kernels(tiling).items() if tiling else ():
                    self._launch.load(kernel, signature)

    @functools.cached_property
    def _bench(self) -> Bench:
        log.warning("Timing kernels on this card, once, for about %.0f s at most.", self._seconds)
        return Bench(self._launch, self._matrices, self._stopwatch())

    def _choose(
        self, purpose: str, shapes: Shapes, begin: Callable[[Sequence[Matrix]], tuple[Group, Search]], share: float
    ) -> dict[str, Choices]:
        keys = {shape: repr((purpose, shape, self._seconds, self._setting)) for shape in shapes}
        new = {shape: begin(shapes[shape]) for shape in shapes if cache.stored("tuned", keys[shape]) is None}
        try:
            chosen = run_searches(self._bench, dict(new.values()), self._started + share * self._seconds) if new else {}
        except RuntimeError as error:
            for shape in new:
                cache.store("tuned", keys[shape], b"[]")
            try:
                self._launch.synchronize()
            except RuntimeError:
                raise KernelError(
                    f"a kernel faulted while it was timed; the next start leaves it out: {error}"
                ) from error
            log.warning("The kernels could not be timed, so they keep their defaults: %s", error)
        else:
            for shape, (group, _) in new.items():
                cache.store("tuned", keys[shape], json.dumps(chosen[group]).encode())
        # Read back: a process on another card of this kind may have stored its own first.
        return {shape: _parsed(cache.stored("tuned", key) or b"[]") for shape, key in keys.items()}

    def _top_of(self, matrix: Matrix) -> Matrix:
        """About `_PREFILL_ROWS` rows, with each part's share of them."""
        counts = [16 * -(-len(part.data) * _PREFILL_ROWS // matrix.rows) for part in matrix.parts]
        parts = [rows_of(part, 0, count) for part, count in zip(matrix.parts, counts, strict=True)]
        return Matrix(self._launch, parts, matrix.interleaved, matrix.gelu)

    def _report(self) -> None:
        if "_bench" in vars(self) and (failures := self._bench.failures):
            (_, tiling), reason = next(iter(failures.items()))
            log.warning("%d kernel variants are left out. The first is %s: %s", len(failures), tiling, reason)


def _parsed(stored: bytes) -> Choices:
    return [(tokens, fields and Tiling(*fields)) for tokens, fields in json.loads(stored)]
