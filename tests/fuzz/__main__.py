"""Runs one target under atheris, with caps on memory and time: `make fuzz TARGET=requests`."""

import argparse
import importlib
import logging
import os
import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import atheris

from fuzz import TARGETS
from fuzz.mutation import Mutator

MAX_BYTES = 2 << 30
MAX_CPU_SECONDS = 5  # This limits one input, in CPU time so that a busy machine does not matter.
MAX_NATIVE_SECONDS = 300  # This limits, in wall time, code that Python cannot interrupt.


class Hang(BaseException):
    """It is not an Exception, because the code under test might catch that."""


class Campaign:
    """Continues after a failure, and keeps the first input for each place that fails."""

    def __init__(self, target, folder, cpu_minutes, minutes):
        self._target, self._folder = target, folder
        self._began, self._cpu_seconds, self._deadline = cpu_time(), 60 * cpu_minutes, time.monotonic() + 60 * minutes
        self._runs, self._faults = 0, set()

    def try_input(self, data):
        self._runs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            self._target.run(data)
            signal.setitimer(signal.ITIMER_PROF, 0)
        except BaseException as error:  # A panic in Rust is no Exception either.
            signal.setitimer(signal.ITIMER_PROF, 0)
            self._keep(data, error)
        spent = cpu_time() - self._began
        if spent > self._cpu_seconds or time.monotonic() > self._deadline:
            print(f"{self._folder.name}: {self._runs:,} inputs, {spent / 60:.1f} CPU min, {len(self._faults)} faults")
            sys.stdout.flush()
            os._exit(bool(self._faults))  # libFuzzer has no other way out.

    def _keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        last = ([frame for frame in frames if "/site-packages/" not in frame.filename and _is_ours(frame)] or frames)[
            -1
        ]
        name = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if name not in self._faults:
            self._faults.add(name)
            (self._folder / name).write_bytes(data)
            print(f"FAULT {self._folder / name}: {error!r:.200}", flush=True)


def _is_ours(frame):
    return frame.name != "_hang" and not frame.filename.startswith((os.path.dirname(os.__file__), "<"))


def _hang(*_):
    raise Hang


def cpu_time():
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("inputs", nargs="*", type=Path, help="run these saved inputs, and nothing else")
    parser.add_argument("--cpu-minutes", type=float, default=10)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="a limit by the clock as well")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for the corpus and the faults")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with atheris.instrument_imports(include=["tandem"]):
        target = importlib.import_module(f"fuzz.{args.target}")
    seeds = target.seeds()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, _hang)
    for path in args.inputs:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        target.run(path.read_bytes())
    if args.inputs:
        return

    folder = args.folder.absolute() / args.target
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    mutator = Mutator(seeds, lambda data: atheris.Mutate(data, len(data) + 32), getattr(target, "WORDS", ()))
    options = [f"-timeout={MAX_NATIVE_SECONDS}", f"-artifact_prefix={folder}/", "-max_len=200000", "-verbosity=0"]
    atheris.Setup(
        ["fuzz", *options, "-len_control=0", str(folder / "corpus")],
        Campaign(target, folder, args.cpu_minutes, args.minutes).try_input,
        custom_mutator=lambda data, most, seed: mutator.mutate(data, random.Random(seed))[:most],
    )
    atheris.Fuzz()


main()
