"""Brings recurrent state up to date after a step that accepted a long n-gram draft.

A slot's state can follow only the first `1 + draft_max` tokens of a decode span. For a step with a longer span, each
recurrent layer saves its inputs in one buffer that all slots share. The span's other accepted tokens are replayed from
there before the slot runs again. `Speculator` allows no further long span until then.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.step import Step, max_lookup_step_tokens
from tandem.workers.runner.transfers import upload


class LongSpanReplay:
    """Each of `layers` commits the saved inputs at the rows of a batch's spans."""

    def __init__(self, layers: Sequence[Callable[[Batch], None]], config: EngineConfig, device: torch.device) -> None:
        self._layers, self._config, self._num_kept = layers, config, 1 + config.draft_max
        self._num_rows = rows = max_lookup_step_tokens(config)
        self._packed = torch.empty(2 * rows + 2 * (rows // (self._num_kept + 1)), dtype=torch.int32, device=device)
        positions, slots = self._packed[: 2 * rows].view(2, rows)
        self._batch = Batch(positions, slots, self._packed[2 * rows :].view(-1, 2), slots[:0, None], rows, True)
        self._graph: torch.cuda.CUDAGraph | None = None
        # For each slot, this holds the first position that its state lacks, and that position's row in the buffers.
        self._behind: dict[int, tuple[int, int]] = {}

    def capture_graph(self) -> None:
        if self._layers and not self._config.eager:
            self._launch({})  # This compiles and loads the kernels, which cannot be captured.
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._run_layers()
            self._graph.replay()

    def before_snapshots(self, step: Step) -> None:
        """Replay up to the step's snapshots. One in a reply lies at the last page boundary before its slot's span."""
        if self._behind:
            for new in step.new_sequences:
                self._behind.pop(new.slot, None)
            saved = {copy.slot for copy in step.snapshot_copies}
            self._replay({s.slot: s.start - s.start % PAGE_TOKENS for s in step.spans if s.slot in saved})

    def before_forward(self, step: Step) -> None:
        """Replay up to the starts of the step's spans, and remember its own long spans."""
        if self._behind:
            self._replay({span.slot: span.start for span in step.spans})
            for span in step.spans:
                self._behind.pop(span.slot, None)
        if self._layers and not step.prefill and any(len(span.tokens) > self._num_kept for span in step.spans):
            self._behind, row = {}, 0
            for span in step.spans:
                self._behind[span.slot] = span.start + self._num_kept, row + self._num_kept
                row += len(span.tokens)

    def _replay(self, ends: dict[int, int]) -> None:
        if ends := {slot: ends[slot] for slot, (start, _) in self._behind.items() if ends.get(slot, 0) > start}:
            self._launch(ends)

    def _launch(self, ends: dict[int, int]) -> None:
        rows, packed = self._num_rows, np.zeros(len(self._packed), np.int32)
        (positions, slots), spans = packed[: 2 * rows].reshape(2, rows), packed[2 * rows :].reshape(-1, 2)
        positions[:], slots[:] = -1, self._config.parallel
        for index, (slot, end) in enumerate(ends.items()):
            start, first = self._behind[slot]
            last = first + end - start
            positions[first:last], slots[first:last], spans[index] = np.arange(start, end), slot, (first, end - start)
            self._behind[slot] = end, last
        upload(packed, self._packed)
        (self._graph.replay if self._graph else self._run_layers)()

    def _run_layers(self) -> None:
        for layer in self._layers:
            layer(self._batch)
