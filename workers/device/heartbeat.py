"""The heartbeat that distinguishes a slow process from a hung one. The step loop counts, and another thread reads."""

import faulthandler
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

_BUSY_SHARE = 0.1  # This is a share of one core. Ray's own threads use about 0.01.
# On a GPU, a long prefill records a CUDA event every few sublayers. A step of fewer tokens is short at any context.
_MIN_EVENT_TOKENS, _SUBLAYERS_PER_EVENT = 64, 4
_STACK_SECONDS = 5  # A loading thread's stack is read this often.


@dataclass(frozen=True)
class Liveness:
    """What a process has done since the previous reading."""

    idle: bool  # It is waiting for something outside its process group, and may do so indefinitely.
    progressed: bool
    busy: bool  # It is computing, or waiting for a core or a disk.
    stack: tuple[str, ...] = ()  # While it loads, these are the loading thread's calls, innermost first.


class Heartbeat:
    """Counts progress. Every wait that this process or its group is not to blame for runs in `with waiting:`."""

    def __init__(self) -> None:
        self.beats = 0
        # A GPU counts these itself. Even a short step can copy host experts for longer than the hang timeout.
        self.device_beats: Callable[[], int] = int
        self.waiting = _Waiting()
        self._thread = 0
        self._stream: torch.cuda.Stream | None = None
        self._events: deque[torch.cuda.Event] = deque(maxlen=1024)
        self._read_beats, self._read_at, self._read_cpu_seconds = 0, 0.0, 0.0
        self._loading_thread: int | None = None
        self._stack: tuple[str, ...] = ()
        self._stack_at = 0.0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Report the calling thread's stack. If it is waiting for a hung GPU, it is busy but its stack stays the same.

        The GPU itself cannot be queried, because the thread may be capturing a CUDA graph.
        """
        self._stack, self._stack_at, self._loading_thread = (), time.monotonic(), threading.get_ident()
        try:
            yield
        finally:
            self._loading_thread = None

    def start(self, device: torch.device) -> None:
        """Start watching the calling thread, which must have captured all of its CUDA graphs."""
        self._thread = threading.get_native_id()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def mark(self, num_tokens: int) -> None:
        """Record that one sublayer of a prefill has been launched."""
        self.beats += 1
        if self._stream and num_tokens >= _MIN_EVENT_TOKENS and not self.beats % _SUBLAYERS_PER_EVENT:
            self._events.append(torch.cuda.current_stream().record_event())

    def read(self) -> Liveness:
        beats, now, cpu_seconds = self.beats + self.device_beats(), time.monotonic(), time.process_time()
        progressed = beats != self._read_beats
        busy = cpu_seconds - self._read_cpu_seconds > _BUSY_SHARE * (now - self._read_at)
        self._read_beats, self._read_at, self._read_cpu_seconds = beats, now, cpu_seconds
        if thread := self._loading_thread:
            if now - self._stack_at >= _STACK_SECONDS:
                self._stack, self._stack_at = _stack_of(thread), now
            return Liveness(self.waiting.idle, progressed, busy, self._stack)
        progressed |= self._events_completed()
        if progressed or self.waiting.idle:
            return Liveness(self.waiting.idle, progressed, busy)
        if self._stream and not self._stream.query():  # A thread spins while it waits for its GPU, hung or not.
            return Liveness(False, False, False)
        return Liveness(False, False, busy or self._thread in runnable_threads(os.getpid()))

    def _events_completed(self) -> bool:
        if not (self._stream and self._events):
            return False
        completed = False
        # Querying an event would create a context on this thread's current GPU, which is GPU 0 by default.
        with torch.cuda.device(self._stream.device):
            while self._events and self._events[0].query():
                self._events.popleft()
                completed = True
        return completed


class _Waiting:
    idle = False

    def __enter__(self) -> None:
        self.idle = True

    def __exit__(self, *exception: object) -> None:
        self.idle = False


def _stack_of(thread: int) -> tuple[str, ...]:
    """Unlike `sys._current_frames`, faulthandler takes no lock and keeps no frame's tensors alive."""
    with suppress(OSError), open(os.memfd_create("stacks"), "w+", errors="replace") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        for text in file.read().split("\n\n"):
            if re.match(rf"(Current t|T)hread 0x0*{thread:x} ", text):
                frames = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
                return tuple(f"{function} ({Path(path).name}:{line})" for path, line, function in frames)
    return ()


def runnable_threads(pid: int) -> set[int]:
    """Return the ids of a process's threads that are running, or waiting only for a core or a disk."""
    found = set()
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError, IndexError):
                if Path(f"/proc/{pid}/task/{task}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"RD":
                    found.add(int(task))
    return found


HEARTBEAT = Heartbeat()  # A process has one step loop.
