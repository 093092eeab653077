"""A script that takes order after order, a line each, since its imports take longer than any one order."""

import atexit
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO


class Taker:
    """Started at the first order, with the script and arguments that `command` gives; after a failure, again."""

    def __init__(self, name: str, command: Callable[[], Sequence[object]]) -> None:
        self._name, self._command = name, command
        self._running = functools.cache(self._start)

    def order(self, *order: object) -> str:
        """The line that it answers with."""
        process, log = self._running()
        try:
            print(json.dumps(order), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{self._name} failed at {order[:3]}:\n{log.read()[-4000:]}")
            return reply
        except BaseException:
            self._running.cache_clear()
            _stop(process)
            raise

    def _start(self) -> tuple[subprocess.Popen, IO[str]]:
        command = [sys.executable, "-P", *self._command()]
        log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (it lives as long as the process)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        atexit.register(_stop, process)
        return process, log


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
