"""Checks and times configs on a model's own tensors."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import SILU, TANH_GELU
from tandem.kernels.ops.activation.reference import activate
from tandem.kernels.ops.check import KernelError
from tandem.kernels.ops.matmul.config import MatmulConfig
from tandem.kernels.ops.matmul.cuda_matrix import FUSED_PREFILL_TOKENS, GATE_RUN, CudaMatrix
from tandem.kernels.quant.cuda_packing import Packed
from tandem.kernels.runtime.launch import Argument, Grid, Kernel, Launcher, signature_of
from tandem.kernels.runtime.timing import GpuTimer, Work

_TOLERANCE = 3e-3
_DISTINCT_TOKENS = 11  # The inputs repeat, which keeps the reference small. No tile size shares a factor with this.
_REFERENCE_WEIGHTS = 1 << 23  # The reference dequantises this many weights at a time.
_MAX_GRAPH_MATRICES, _MAX_GRAPH_BYTES = 12, 512 << 20
_PAUSE, _PAUSE_CYCLES = Kernel("pause.cu", "pause_for", 1), 2000


Config = Any  # Each kind of group has its own NamedTuple.


class Trial(NamedTuple):
    config: Config | None  # None runs a kernel that has no config. For a matrix, that is cuBLAS.
    tokens: int


class Tunable(Protocol):
    """A group of operations that get one config."""

    def kernels(self, config: Config) -> dict[Kernel, str]:
        """Return the kernels that the config launches, with their signatures."""

    def check(self, config: Config) -> None:
        """Raise an error if the config's results are wrong."""

    def timed_work(self, trial: Trial) -> list[Work]:
        """Return the operations to time, which run one after another."""


def kernels_of(matmul: Callable[[Callable[..., None]], object]) -> dict[Kernel, str]:
    found = {}

    def note(kernel: Kernel, _: Grid, *arguments: Argument) -> None:
        found[kernel] = signature_of(arguments)

    matmul(note)
    return found


def require_rows_close(out: Tensor, expected: Tensor) -> None:
    error = float(((out - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error < _TOLERANCE:
        raise KernelError(f"it differs from the reference by a relative error of {error:.2g}")


class MatrixGroup:
    """A group of matrices that have one shape and layout."""

    def __init__(self, launch: Launcher, matrices: Sequence[CudaMatrix]) -> None:
        self.first, self._launch = matrices[0], launch
        self.timed = matrices[: max(1, min(_MAX_GRAPH_MATRICES, _MAX_GRAPH_BYTES // self.first.bytes))]
        self._fingerprints: dict[tuple[int, bool], Tensor] = {}

    def kernels(self, config: MatmulConfig) -> dict[Kernel, str]:
        return kernels_of(lambda note: self.first.matmul(config)(note, self._distinct[:1]))

    def timed_work(self, trial: Trial) -> list[Work]:
        matmuls = [matrix.matmul(trial.config) if trial.config else _dense(matrix) for matrix in self.timed]
        x = self.inputs(trial.tokens)
        return [functools.partial(matmul, self._launch, x) for matmul in matmuls]

    def inputs(self, tokens: int) -> Tensor:
        return self._distinct.repeat(-(-tokens // _DISTINCT_TOKENS), 1)[:tokens]

    def check(self, config: MatmulConfig) -> None:
        """Require results near the reference, and the same bits as earlier configs of this summation order.

        The input has more tokens than one thread block takes.
        """
        out = self.first.matmul(config)(self._launch, self.inputs(8 * config.token_tiles + _DISTINCT_TOKENS))
        require_rows_close(out[:_DISTINCT_TOKENS], self._expected)
        prints = out.add_(0.0).view(torch.int32).sum(1, dtype=torch.int32).cpu()  # Adding turns -0 into 0.
        known = self._fingerprints.get(config.order, prints)
        if not prints.equal(known[torch.arange(len(prints)) % _DISTINCT_TOKENS]):
            raise KernelError("its bits depend on the batch or on the config")
        self._fingerprints[config.order] = known

    @functools.cached_property
    def _distinct(self) -> Tensor:
        x = torch.randn(_DISTINCT_TOKENS, self.first.columns, generator=torch.Generator().manual_seed(0))
        return (x / 2).half().to(self._launch.device)

    @functools.cached_property
    def _expected(self) -> Tensor:
        """The float32 result, from the dequantisation kernel that the start-up check has verified."""
        x, rows = self._distinct.float(), 16 * max(1, _REFERENCE_WEIGHTS // 16 // self.first.columns)
        runs = [rows_of(part, start, rows) for part in self.first.parts for start in range(0, part.rows, rows)]
        sums = torch.cat([x @ CudaMatrix(self._launch, [run]).dequantise().float().T for run in runs], 1)
        if not self.first.interleaved:
            return sums
        gate, up = sums.unflatten(1, (-1, 2, GATE_RUN)).unbind(2)
        return activate(gate, up, TANH_GELU if self.first.gelu else SILU).flatten(1)


def rows_of(part: Packed, start: int, count: int) -> Packed:
    """Return a view of some rows. `start` and `count` are multiples of 16."""
    data = part.data[start // 16 : (start + count) // 16]
    return dataclasses.replace(part, data=data, rows=min(count, part.rows - start))


class Benchmark:
    """A benchmark checks and times trials. It reads `weights` between timings, which flushes L2 with no allocation."""

    def __init__(self, launch: Launcher, weights: Iterable[CudaMatrix], timer: GpuTimer) -> None:
        self.failures: dict[tuple[Tunable, Config], str] = {}
        self._launch, self._timer = launch, timer
        self._passed: set[tuple[Tunable, Config]] = set()
        self._broken: dict[Kernel, Exception] = {}
        self._compiled: set[Kernel] = set()
        self._flushed, missing = [], 2 * launch.l2_bytes
        for data in sorted((part.data for matrix in weights for part in matrix.parts), key=Tensor.numel, reverse=True):
            if missing > 0:
                self._flushed.append(data.flatten()[-missing:].view(torch.int32))
                missing -= data.numel()

    def run(self, wanted: dict[Tunable, list[Trial]], deadline: float = math.inf) -> dict[Tunable, dict[Trial, float]]:
        """Return the microseconds per operation, with its pause, of each trial that passed its check.

        After the deadline, only each group's first trial is compiled.
        """
        self._compile(wanted, deadline)
        times: dict[Tunable, dict[Trial, float]] = {group: {} for group in wanted}
        self._timer.warm_up(self._flush)
        for group, trials in wanted.items():
            for i, trial in enumerate(trials):
                if (i == 0 or self._is_compiled(group, trial.config)) and self.passes(group, trial.config):
                    times[group][trial] = self._time(group, trial)
        self._timer.release()
        return times

    def _compile(self, wanted: dict[Tunable, list[Trial]], deadline: float) -> None:
        jobs: dict[Kernel, tuple[str, float]] = {}
        for group, trials in wanted.items():
            for i, (config, _) in enumerate(trials):
                for kernel, signature in group.kernels(config).items() if config else ():
                    if kernel not in self._compiled and (i == 0 or kernel not in jobs):
                        jobs[kernel] = signature, deadline if i else math.inf

        def build(kernel: Kernel) -> None:
            signature, due = jobs[kernel]
            if time.monotonic() < due:
                try:
                    self._launch.compile(kernel, signature)
                except Exception as error:
                    self._broken[kernel] = error
                self._compiled.add(kernel)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(build, jobs))

    def _is_compiled(self, group: Tunable, config: Config | None) -> bool:
        return config is None or self._compiled.issuperset(group.kernels(config))

    def passes(self, group: Tunable, config: Config | None) -> bool:
        if isinstance(config, MatmulConfig):
            config = config._replace(ahead=0)  # Prefetching changes no bit.
        if config is None or (group, config) in self._passed:
            return True
        if (group, config) in self.failures:
            return False
        try:
            for kernel in group.kernels(config).keys() & self._broken:
                raise self._broken[kernel]
            group.check(config)
        except Exception as error:
            self._launch.synchronize()  # This raises if the kernel has faulted, after which nothing can run.
            self.failures[group, config] = str(error)
            return False
        self._passed.add((group, config))
        return True

    def _time(self, group: Tunable, trial: Trial) -> float:
        operations, in_a_graph = group.timed_work(trial), trial.tokens <= FUSED_PREFILL_TOKENS
        pause = functools.partial(self._launch, _PAUSE, (1, 1, 1), _PAUSE_CYCLES)
        pause()  # The kernel cannot be loaded inside a graph.

        def work() -> None:
            for operation in operations:
                if in_a_graph:
                    pause()
                operation()

        return (self._timer.graphed if in_a_graph else self._timer.eager)(work, self._flush) / len(operations)

    def _flush(self) -> None:
        for each in self._flushed:
            each.max()


def _dense(matrix: CudaMatrix) -> Callable[[Launcher, Tensor], Tensor]:
    if matrix.interleaved:
        return lambda _, x: x @ matrix.dequantise().T
    return lambda _, x: torch.mm(x, matrix.dequantise().T, out_dtype=torch.float32)
