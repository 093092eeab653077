"""The builds of the CPU kernels that this machine can run, and cases that all kernels are tested on."""

from pathlib import Path

import pytest

from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.kernels.runtime.cpu_build import THIS_CPU

MASKS = [
    AttentionMask(window=5),
    AttentionMask(window=2048, first=1),
    AttentionMask(causal=False),
    AttentionMask(window=130, causal=False),
]

_FEATURES = set(Path("/proc/cpuinfo").read_text().split())

# Each build has its compiler flags, and the CPU feature that it needs to be worth testing here.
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
