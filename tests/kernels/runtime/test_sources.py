"""The C++ and CUDA sources in the operations' folders."""

import pytest

from support.kernels.cuda_kernels import Recorder
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.attention.check import check_attention
from tandem.kernels.ops.attention.interface import CAUSAL
from tandem.kernels.ops.check import Check, KernelError
from tandem.kernels.ops.matmul.check import check_int8_matmul
from tandem.kernels.runtime.launch import SOURCES, compile_for


def test_every_source_is_in_a_csrc_folder_and_has_a_unique_name():
    paths = [path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert {path.parent.name for path in paths} == {"csrc"}
    assert len({path.name for path in paths}) == len(paths)


@pytest.mark.parametrize(
    ("check", "file"),
    [
        (Check(check_int8_matmul, ("F16",)), "w8a8_hopper.cu"),
        (Check(check_attention, (256, False, "f16", CAUSAL, "plain", 2, 70)), "attention_hopper.cu"),
    ],
    ids=["w8a8", "attention"],
)
def test_the_hopper_kernels_compile(check, file):
    """The emulator cannot run them."""
    recorder = Recorder((9, 0))
    kernels = CudaKernels(recorder)
    kernels.int8_prefill = True
    with pytest.raises(KernelError):  # Nothing runs, so the first comparison fails.
        check.run(kernels)
    sources = [source for kernel, source in recorder.sources.items() if kernel.file == file]
    assert sources and all(compile_for(source, (9, 0)).startswith(b"\x7fELF") for source in sources)
