"""The builds of the CPU kernels that this machine can run, and cases that all kernels are tested on."""

from pathlib import Path

import pytest

from tandem.kernels.cpu.build import THIS_CPU
from tandem.kernels.interface import Reach

REACHES = [Reach(window=5), Reach(window=2048, first=1), Reach(causal=False), Reach(window=130, causal=False)]

_INFO = Path("/proc/cpuinfo")
_FEATURES = set(_INFO.read_text().split()) if _INFO.exists() else set()

# Compiler flags, and the CPU feature that makes them worth testing here.
_TARGETS = {
    "native": (THIS_CPU, None),
    "avx512-without-vnni": (("-march=skylake-avx512",), "avx512_vnni"),
    "avx2": (("-march=haswell",), "avx2"),
    "portable": (("-DTANDEM_PORTABLE",), None),
}
each_target = pytest.mark.parametrize(
    "target",
    [pytest.param(flags, id=name) for name, (flags, needs) in _TARGETS.items() if not needs or needs in _FEATURES],
)
