"""The timer that decides when a long prefill pauses for a decode step."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

import torch

_RECENT_STEPS = 4


class PauseTimer:
    """Gives decode steps a share of the time. If one takes t, the prefill runs for t * (1 - share) / share in between.

    t is the shortest of the last few steps. Otherwise one slow step, such as one that saves snapshots, would be
    followed by a pause several times as long.
    """

    def __init__(self, share: float, device: torch.device) -> None:
        self._share, self._on_gpu = share, device.type == "cuda"
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._resumed_at = 0.0
        self._previous_sublayer: torch.cuda.Event | None = None

    def start(self) -> None:
        self._resumed_at, self._previous_sublayer = time.perf_counter(), None

    def is_due(self) -> bool:
        """Call it after launching each sublayer. It keeps the host one sublayer ahead of the GPU, and no more."""
        if self._on_gpu:
            previous, self._previous_sublayer = self._previous_sublayer, torch.cuda.current_stream().record_event()
            if previous:
                previous.synchronize()
        prefill_seconds = time.perf_counter() - self._resumed_at
        return prefill_seconds * self._share >= min(self._step_seconds, default=0) * (1 - self._share)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the prefill's launched work, and time the decode step that runs inside."""
        if self._previous_sublayer:
            self._previous_sublayer.synchronize()
        paused_at = time.perf_counter()
        yield
        self._step_seconds.append(time.perf_counter() - paused_at)
        self.start()
