"""The build of the CPU library, and its thread pool."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.runtime import cpu_build
from tandem.kernels.runtime.cpu_build import NoCompiler


def library_returning(answer):
    return f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {answer}; }}'


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Return the source of a library that is small enough to build often, and give it its own cache."""
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setattr(cpu_build, "SOURCES", tmp_path)
    path = tmp_path / "csrc/answer.h"
    path.parent.mkdir()
    path.write_text(library_returning(1))
    return path


def test_simultaneous_starts_compile_once(source, tmp_path, monkeypatch):
    compiler, calls = tmp_path / "my compiler", tmp_path / "calls"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{calls}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with ThreadPoolExecutor(3) as starts:
        assert list(starts.map(lambda _: cpu_build.build().answer(), range(3))) == [1, 1, 1]
    assert calls.read_text().count("-shared") == 1


def test_changed_source_or_flags_compile_again(source):
    assert cpu_build.build(["-DANSWER=2"]).answer() == 1
    source.write_text(library_returning("ANSWER"))
    assert cpu_build.build(["-DANSWER=2"]).answer() == 2
    assert cpu_build.build(["-DANSWER=3"]).answer() == 3


def test_a_damaged_cache_is_rebuilt(source, tmp_path):
    cpu_build.build()
    (kept,) = tmp_path.glob("my cache/kernels/cpu-*")
    kept.write_bytes(kept.read_bytes()[:1000])
    assert cpu_build.build().answer() == 1


@pytest.mark.parametrize(("variable", "value"), [("PATH", ""), ("CXX", "no-such-compiler"), ("CXX", "false")])
def test_without_a_working_compiler_the_error_names_the_remedy(source, monkeypatch, variable, value):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(NoCompiler, match=r"apt install g\+\+"):
        cpu_build.build()


def threads():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("count", [1, 3])
def test_worker_threads_sleep_when_idle_and_end_with_their_owner(count):
    x, weight, before = torch.ones(500, 1000), torch.ones(1000), threads()
    kernels = CpuKernels(count)
    kernels.add_rms_norm(x, None, weight, 0.1)
    helpers = threads() - before
    assert len(helpers) == count - 1
    eventually(lambda: all("(sleeping)" in Path(f"/proc/self/task/{each}/status").read_text() for each in helpers))
    del kernels
    eventually(lambda: not helpers & threads())


def test_callers_on_several_threads_can_share_the_kernels():
    kernels, weight = CpuKernels(4), torch.ones(500)

    def count_up(rows):
        residual, delta = torch.zeros(rows, 500), torch.ones(rows, 500)
        for _ in range(300):
            kernels.add_rms_norm(residual, delta, weight, 0.1)
        return residual.unique().tolist()

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count_up, [21, 40, 64])) == [[300]] * 3
