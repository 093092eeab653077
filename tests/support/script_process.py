"""Keeps a helper script running between calls, because its imports take longer than any one call."""

import atexit
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO


class ScriptProcess:
    """A script that answers each line of JSON with one line. `command` returns the script and its arguments.

    The script starts at the first call, and starts again after a failure.
    """

    def __init__(self, name: str, command: Callable[[], Sequence[object]]) -> None:
        self._name, self._command = name, command
        self._running = functools.cache(self._start)

    def call(self, *arguments: object) -> str:
        """Return the line that the script answers with."""
        process, log = self._running()
        try:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{self._name} failed at {arguments[:3]}:\n{log.read()[-4000:]}")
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
