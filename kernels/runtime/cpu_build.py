"""Compiles the kernels for this CPU, once, into the kernel cache."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.quant.codebooks import tables_header
from tandem.kernels.runtime.cache import cache_folder, cached, locked

SOURCES = Path(__file__).parents[1]
THIS_CPU = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
# Without contraction, the source alone decides how sums are rounded.
_ARITHMETIC = ("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", *_ARITHMETIC)

_INSTALL = "Install g++ or clang++ (on Debian or Ubuntu: apt install g++), or name a C++17 compiler in CXX."


class NoCompiler(RuntimeError):
    """The CPU kernels cannot be built here. The message names the remedy."""


def build(target: Sequence[str] = THIS_CPU) -> ctypes.CDLL:
    """Return the library, built with the instructions that the compiler flags in `target` allow."""
    command = [*_compiler(), *FLAGS, *target, f"-DPAGE_TOKENS={PAGE_TOKENS}"]
    key, folder = _fingerprint(command), cache_folder()
    try:
        with locked("cpu"):  # Workers start together, so one compiles while the others wait.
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
    return repr((command, macros, platform.libc_ver(), _headers()))


def _headers() -> dict[str, str]:
    """Return the C++ sources of every `csrc` folder. Their names are unique, so an include needs no path."""
    headers = {path.name: path.read_text("utf-8") for path in sorted(SOURCES.rglob("csrc/*.h"))}
    return headers | {"tables.h": tables_header()}


def _compile(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library, unit, headers = Path(folder, "library.so"), Path(folder, "library.cpp"), _headers()
        for name, text in headers.items():
            Path(folder, name).write_text(text, "utf-8")
        unit.write_text("".join(f'#include "{name}"\n' for name in headers if name != "tables.h"))
        _run([*command, "-shared", str(unit), "-o", str(library)])
        return library.read_bytes()


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise NoCompiler(f"The compiler {command[0]} cannot be run: {error.strerror}. {_INSTALL}") from error
    if done.returncode:
        raise NoCompiler(f"{command[0]} could not build the CPU kernels. {_INSTALL}\n{done.stderr[-2000:]}".strip())
    return done.stdout
