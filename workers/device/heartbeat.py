"""Signs that tell a process at slow work from one that hangs. The step loop only counts; another thread reads."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

_BUSY_SHARE = 0.1  # of a core; Ray's own threads take about a hundredth
# On a GPU, a long prefill leaves a mark after every few branches. A step of fewer rows is short at any context.
_FEWEST_MARKED_ROWS, _BRANCHES_A_MARK = 64, 4


@dataclass(frozen=True)
class Liveness:
    """Since the last reading."""

    idle: bool  # it waits for someone who is not one of its group, and may do so for ever
    progressed: bool
    busy: bool  # it computes, or waits for a core or a disk


class Heartbeat:
    """`with HEARTBEAT.rest:` goes around each wait that is no fault of this process or its group."""

    def __init__(self) -> None:
        self.beats = 0
        self.rest = _Rest()
        self._thread = 0
        self._stream: torch.cuda.Stream | None = None
        self._marks: deque[torch.cuda.Event] = deque(maxlen=1024)
        self._read_beats, self._read_at, self._read_cpu_seconds = 0, 0.0, 0.0

    def start(self, device: torch.device) -> None:
        """From the thread that computes, once it will capture no more graphs."""
        self._thread = threading.get_native_id()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def mark(self, rows: int) -> None:
        """A branch of a prefill has been queued."""
        self.beats += 1
        if self._stream and rows >= _FEWEST_MARKED_ROWS and not self.beats % _BRANCHES_A_MARK:
            self._marks.append(torch.cuda.current_stream().record_event())

    def read(self) -> Liveness:
        beats, now, cpu_seconds = self.beats, time.monotonic(), time.process_time()
        progressed = beats != self._read_beats
        busy = cpu_seconds - self._read_cpu_seconds > _BUSY_SHARE * (now - self._read_at)
        self._read_beats, self._read_at, self._read_cpu_seconds = beats, now, cpu_seconds
        progressed |= self._passed_marks()
        if progressed or self.rest.idle:
            return Liveness(self.rest.idle, progressed, busy)
        if self._stream and not self._stream.query():  # A thread spins while it waits for its GPU, hung or not.
            return Liveness(False, False, False)
        return Liveness(False, False, busy or self._thread in runnable_threads(os.getpid()))

    def _passed_marks(self) -> bool:
        if not (self._stream and self._marks):
            return False
        passed = False
        # An event is asked on the thread's current card. Here that is the first, where it would open a context.
        with torch.cuda.device(self._stream.device):
            while self._marks and self._marks[0].query():
                self._marks.popleft()
                passed = True
        return passed


class _Rest:
    idle = False

    def __enter__(self) -> None:
        self.idle = True

    def __exit__(self, *exception: object) -> None:
        self.idle = False


def runnable_threads(pid: int) -> set[int]:
    """Those that run, or wait only for a core or a disk. None, where there is no /proc."""
    found = set()
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError, IndexError):
                if Path(f"/proc/{pid}/task/{task}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"RD":
                    found.add(int(task))
    return found


HEARTBEAT = Heartbeat()  # A process has one step loop.
