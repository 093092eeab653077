"""Turns the signals that stop a server into one KeyboardInterrupt, so that cleanup code runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Records the stop signals received. Only the first raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.received: list[int] = []

    def install(self) -> None:
        """Install the handlers. Call this again after `ray.init`, which replaces the SIGTERM handler."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                # nohup makes a process ignore SIGHUP, and it must stay ignored.
                if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):
                    signal.signal(number, self._handle)

    def check(self) -> None:
        """Raise KeyboardInterrupt again, in case a library has swallowed it."""
        if self.received:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        if len(self.received) == 1:
            raise KeyboardInterrupt


@contextmanager
def until_interrupted() -> Iterator[Interrupts]:
    """Run the block until an interrupt ends it quietly, even if a library turned it into another exception."""
    before = {number: signal.getsignal(number) for number in SIGNALS}
    interrupts = Interrupts()
    interrupts.install()
    try:
        yield interrupts
    except (KeyboardInterrupt, SystemExit):
        pass
    except Exception:
        if not interrupts.received:
            raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)
