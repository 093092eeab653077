"""Compiles the kernels for this CPU, once, into the kernel cache."""

import ctypes
import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tandem.kernels.cache import cache_folder, cached
from tandem.kernels.codebooks import tables_header
from tandem.kernels.interface import PAGE_TOKENS

SOURCES = Path(__file__).parent
THIS_CPU = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
# Without contraction, the source alone decides how sums are rounded.
_ARITHMETIC = ("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", *_ARITHMETIC)

_INSTALL = "Install g++ or clang++ (on Debian or Ubuntu: apt install g++), or name a C++17 compiler in CXX."


class NoCompiler(RuntimeError):
    """The CPU kernels cannot be built here. The message names the remedy."""


def build(target: Sequence[str] = THIS_CPU) -> ctypes.CDLL:
    """The library, using the instructions that the compiler flags in `target` allow."""
    command = [*_compiler(), *FLAGS, *target, f"-DPAGE_TOKENS={PAGE_TOKENS}"]
    key, folder = _fingerprint(command), cache_folder()
    try:
        with (folder / "cpu.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Workers start together: one compiles while the others wait.
            binary = cached("cpu", key, lambda: _compile(command))
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise NoCompiler(
            f"The CPU kernels cannot be saved or loaded: {error}. "
            "Set TANDEM_CACHE to a folder with free space, from which programs may run."
        ) from error


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        return [chosen] if shutil.which(chosen) else shlex.split(chosen)
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise NoCompiler(f"The CPU kernels need a C++ compiler, and none is on the PATH. {_INSTALL}")


def _fingerprint(command: list[str]) -> str:
    # The predefined macros name the compiler's version and every CPU feature that it would use.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_text("utf-8") for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    return repr((command, macros, platform.libc_ver(), sources, tables_header()))


def _compile(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        Path(folder, "tables.h").write_text(tables_header())
        _run([*command, "-I", folder, "-shared", str(SOURCES / "library.cpp"), "-o", str(library)])
        return library.read_bytes()


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise NoCompiler(f"The compiler {command[0]} cannot be run: {error.strerror}. {_INSTALL}") from error
    if done.returncode:
        raise NoCompiler(f"{command[0]} could not build the CPU kernels. {_INSTALL}\n{done.stderr[-2000:]}".strip())
    return done.stdout
