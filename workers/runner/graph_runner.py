"""Runs a function over a step's rows: on a GPU, for decode, by replaying a CUDA graph of it."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

from tandem.workers.protocol.step import Step, TokenSpan, max_decode_tokens
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.sampler import Seats

Result = TypeVar("Result")


class GraphRunner(Generic[Result]):
    """With a `stride`, every run is padded to that many rows. A graph's result holds only until the next pass."""

    def __init__(self, forward: Callable[[StepInputs], Result], seats: Seats, stride: int = 0) -> None:
        self._forward, self._seats, self._stride = forward, seats, stride
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[StepInputs, Callable[[], Result]]] = {}

    def capture_graphs(self) -> None:
        """One for each of a few row counts."""
        limits, unit = self._seats.engine_config, self._stride or 1
        if limits.eager:
            return
        most = limits.parallel if self._stride else max_decode_tokens(limits)
        counts = {most, *(n for n in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if n < most)}
        self._sizes = sorted(count * unit for count in counts)
        pool = torch.cuda.graph_pool_handle()
        for rows in reversed(self._sizes):  # Smaller graphs fit in the memory of the first.
            longest = self._stride or min(rows, 1 + limits.draft_max)
            inputs = self._inputs(rows, min(rows // unit, limits.parallel), longest, True)
            inputs.fill([])
            self._forward(inputs)  # Compiling and loading kernels cannot be recorded.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                result = self._forward(inputs)
            graph.replay()  # The first launch uploads it, which no request should wait for.
            self._graphs[rows] = inputs, functools.partial(_replay, graph, result)

    def prepare(self, runs: list[TokenSpan], prefill: bool = False) -> tuple[StepInputs, Callable[[], Result]]:
        """Upload the runs. Returns where to, and what queues the pass."""
        lengths = [self._stride or len(run.tokens) for run in runs]
        if self._graphs and not prefill:
            inputs, queue = self._graphs[self._sizes[bisect_left(self._sizes, sum(lengths))]]
        else:
            inputs = self._inputs(sum(lengths), len(lengths), max(lengths), not prefill)
            queue = functools.partial(self._forward, inputs)
        inputs.fill(runs, self._stride)
        return inputs, queue

    def run(self, runs: list[TokenSpan], prefill: bool = False) -> Result:
        return self.prepare(runs, prefill)[1]()

    def _inputs(self, rows: int, sequences: int, longest: int, invariant: bool) -> StepInputs:
        return StepInputs(
            rows, sequences, longest, invariant, self._seats.page_table, self._seats.engine_config.parallel
        )


def warm_up_steps(seats: Seats) -> Iterator[Step]:
    """Short and long prefills, so that no request waits for a compiler. Every page must still be unowned."""
    longest = min(seats.engine_config.prefill_chunk, seats.max_length) if seats.device.type == "cuda" else 1
    for length in sorted({longest, *(n for n in (1, 9, 17, 33, 200) if n < longest)}):
        yield Step(prefill=True, spans=[TokenSpan(0, 0, [0] * length)], logprobs=1)


def _replay(graph: torch.cuda.CUDAGraph, result: Result) -> Result:
    graph.replay()
    return result
