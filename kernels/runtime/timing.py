"""Times work on the current GPU."""

import contextlib
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

_REPEATS = 4
_WARM_UP_SECONDS = 0.05


class GpuTimer:
    """The timer returns the shortest of a few runs, in microseconds. `before` precedes each run and is not timed."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._stream = stream or torch.cuda.Stream()  # Graphs are captured on it.
        self._last: torch.cuda.CUDAGraph | None = None  # The next graph reuses this one's memory pool.

    def warm_up(self, work: Work) -> None:
        """Keep the GPU busy for a moment, because an idle GPU lowers its clocks."""
        until = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < until:
            work()
            torch.cuda.synchronize()

    def eager(self, work: Work, before: Work) -> float:
        runs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
        for start, end in runs:
            before()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return 1000 * min(start.elapsed_time(end) for start, end in runs)

    def graphed(self, work: Work, before: Work) -> float:
        """Time the work as a CUDA graph. Its kernels must have run before."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):  # torch.cuda.graph would also empty the allocator's cache each time.
            graph.capture_begin(pool=self._last.pool() if self._last else None, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._last = graph
        return self.eager(graph.replay, before)

    def release(self) -> None:
        """Free the graphs' memory."""
        self._last = None
        torch.cuda.empty_cache()
