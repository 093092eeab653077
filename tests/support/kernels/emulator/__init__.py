"""The CUDA kernels, compiled as C++ and run on the CPU."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import torch

from support.cache import cached
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.runtime.launch import Launcher, source_files

_HEADER = Path(__file__).with_name("device.cuh")
_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-ffp-contract=off", "-w"]
_FLAGS += ["-march=native", "-fvisibility=hidden"]
_RUN = """
extern "C" __attribute__((visibility("default")))
bool run(int x, int y, int z, int threads, int shared_bytes, const void* packed) {
  Arguments arguments;
  std::memcpy(&arguments, packed, sizeof arguments);
  return emulator::run_grid({x, y, z}, threads, shared_bytes, [&] { entry(arguments); });
}
"""


def _digest(*texts):
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:20]


def _precompiled_header():
    def make(folder):
        (folder / _HEADER.name).write_text(
            _HEADER.read_text().replace("#pragma once", "#ifndef EMULATED\n#define EMULATED") + "#endif\n"
        )
        subprocess.run(["g++", *_FLAGS, "-xc++-header", _HEADER.name], cwd=folder, check=True)

    return cached(f"emulator/header-{_digest(_HEADER.read_text(), _FLAGS)}", make)


def _sources():
    files = source_files() | {"hopper.cuh": _HEADER.with_name("hopper.cuh").read_text()}

    def make(folder):
        for name, text in files.items():
            (folder / name).write_text(text)

    return cached(f"emulator/sources-{_digest(files)}", make)


class EmulatedLauncher(Launcher):
    num_sms, l2_bytes, rings = 4, 1 << 10, ("LaneRing", "BulkRing")

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.sources = {}

    def compile(self, kernel, signature):
        source, headers, files = kernel.source(signature), _precompiled_header(), _sources()
        self.sources[kernel] = source

        def make(folder):
            command = ["g++", *_FLAGS, "-shared", f"-I{headers}", f"-I{files}", "-xc++", "-", "-o", folder / "run.so"]
            text = f"#include <device.cuh>\n{source}#define entry {kernel.symbol}{_RUN}"
            subprocess.run(command, input=text, text=True, check=True)

        return cached(f"emulator/{_digest(source, files, headers, _RUN)}", make) / "run.so"

    def _load(self, kernel, signature):
        run = ctypes.CDLL(self.compile(kernel, signature)).run
        run.restype = ctypes.c_bool

        def launch(grid, arguments):
            assert run(*grid, 32 * kernel.warps, kernel.shared_bytes, arguments), "a deadlock, or shared memory overrun"

        assert kernel.shared_bytes <= (227 if kernel.cluster else 99) << 10
        return launch


class EmulatedHopper(EmulatedLauncher):
    """This launcher also runs the kernels that use `wgmma` on half precision."""

    is_hopper = True


class EmulatedKernels(CudaKernels):
    def __init__(self):
        super().__init__(EmulatedLauncher())

    def _dense_matmul(self, x, dense):
        return x.float() @ dense.float().T  # Only CUDA's matmul takes an output type.
