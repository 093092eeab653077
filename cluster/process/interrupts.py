"""Turns the signals that stop a server into one KeyboardInterrupt, so that clean-up runs. `Guard` bounds it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    def __init__(self) -> None:
        self.received: list[int] = []

    def install(self) -> None:
        """Call it again after `ray.init`, which takes SIGTERM for itself."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # under nohup
                    signal.signal(number, self._handle)

    def check(self) -> None:
        """Raise again an interrupt that a library swallowed."""
        if self.received:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        if len(self.received) == 1:
            raise KeyboardInterrupt


@contextmanager
def until_interrupted() -> Iterator[Interrupts]:
    """An interrupt ends the block quietly, whatever error a library has made of it."""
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
