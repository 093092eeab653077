"""`tandem doctor` with real CPU workers, and with a fake NVIDIA driver."""

import os
import re
import subprocess
import sys

import pytest

from support.machines import nvidia
from support.servers.server import tandem
from tandem.cluster.cli.doctor import machine, report
from tandem.cluster.cli.doctor.collectives import Timings
from tandem.placement.schema.devices import MIB, DeviceBudget
from tandem.workers.distributed.collectives import CollectiveError

# Every process runs this first. It simulates a link that corrupts data.
BROKEN_LINK = """
import sys
if any("forkserver" in word for word in sys.orig_argv):
    from tandem.workers.distributed.collectives import Collectives

    all_reduce = Collectives.all_reduce
    Collectives.all_reduce = lambda *a, **k: all_reduce(*a, **k) + 1
"""
ON_GPUS = """
import os
from tandem.cluster.cli.doctor import machine
from tandem.cluster.cli.doctor import report
print(*report.examine(None), *machine.driver("13.0"), *machine.driver("12.9"), sep="\\n")
os.environ["INIT_STATUS"] = "803"
print(*report.examine(None), sep="\\n")
"""


def findings(text):
    """Return the findings, one on each line, and check that every problem has a remedy."""
    found = [" ".join(each.split()) for each in re.split(r"\n(?! )", text.strip())]
    assert all(("Remedy: " in each) != each.startswith("ok ") for each in found), text
    return "\n".join(found)


def test_on_cpu_it_times_real_workers():
    done = tandem("doctor", "--device", "cpu:0,cpu:1")
    assert done.returncode == 0, done.stdout + done.stderr
    said = findings(done.stdout)
    assert "ok CPU kernels built" in said
    assert re.search(r"ok link [\d.]+ GB/s from cpu:0 to cpu:1", said)
    assert re.search(r"ok all-reduce results are correct; [1-9][\d,]* µs for one token, [\d,.]+ ms for 256", said)


def test_a_wrong_all_reduce_is_a_fault_and_a_missing_compiler_a_warning(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_LINK)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = tandem("doctor", env=os.environ | {"PYTHONPATH": path, "CXX": "/nowhere/c++", "CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    said = findings(done.stdout)
    assert re.search("fault all-reduce rank .: a test all-reduce came out wrong Remedy: .* --device cpu:0", said)
    assert re.search("warning CPU kernels .* Install g", said)
    assert "CUDA_VISIBLE_DEVICES is ''; unset it" in said


def test_each_fault_of_the_gpus_is_named_with_its_remedy():
    environment = os.environ | nvidia.environment(ORDER="321")
    said = findings(subprocess.check_output([sys.executable, "-P", "-c", ON_GPUS], env=environment, text=True))
    for expected in (
        "ok cuda:0 NVIDIA Card 3, 3.00 GiB free of 8.00 GiB",
        "warning cuda:0 other programs hold 5.00 GiB",
        "ok cuda:0 PCIe 4.0, 16 of 16 lanes",
        "fault cuda:1 compute capability 7.5 is below 8.0",
        "warning cuda:1 PCIe 4.0, 4 of 16 lanes",
        "warning peer access none between cuda:0 and cuda:1; cuda:1 and cuda:2 Remedy",
        "fault driver 570.86, for CUDA up to 12.8, but torch is built for CUDA 13.0",
        "Install driver 580 or later, or torch 2.11 for CUDA 12.8.",
        "ok driver 570.86, for CUDA up to 12.8\nok torch",
        "fault driver The NVIDIA driver failed in cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    ):
        assert expected in said
    assert "all-reduce" not in said


def test_broken_peer_access_is_retried_without_it_and_a_slow_all_reduce_is_reported(monkeypatch):
    def measure(budgets, peer_access):
        if peer_access:
            raise CollectiveError("a test all-reduce did not finish")
        return Timings(100e-6, 0.01, 4e9)

    monkeypatch.setattr(report, "measure", measure)
    said = findings(
        "\n".join(
            map(
                str, report._check_collectives([DeviceBudget("cuda:0", 1), DeviceBudget("cuda:1", 1)], peer_access=True)
            )
        )
    )
    assert re.match("warning peer access advertised, but a test all-reduce did not finish.*NCCL_P2P_DISABLE=1", said)
    assert re.search("ok link 4.00 GB/s.*\nwarning all-reduce .* 13 ms a token.*--split-mode layer", said)


def test_dockers_default_shared_memory_gets_the_size_to_give():
    assert "--shm-size=512m" in machine.shared_memory(64 * MIB, gpu_count=2).remedy
    assert machine.shared_memory(512 * MIB, gpu_count=2).verdict == "ok"


@pytest.mark.gpu
def test_two_ranks_on_a_real_gpu():
    done = tandem("doctor", "--device", "cuda:0,cuda:0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "results are correct" in findings(done.stdout)
