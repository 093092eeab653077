"""The survey against stand-ins for NVIDIA's two libraries, which number three GPUs differently, and on a real GPU."""

import json
import os
import subprocess
import sys

import pytest

from support.machines import nvidia
from tandem.placement.hardware.host_memory import HOST_SHARE, available_host_bytes
from tandem.placement.hardware.selection import DeviceSelection, local_budgets
from tandem.placement.hardware.survey import GpuInfo, survey_gpus
from tandem.placement.schema.devices import GIB, MIB
from tandem.placement.schema.options import PlanRefused

SURVEY = """
import json
from tandem.placement.schema.options import DevicesUnavailable
from tandem.placement.hardware.survey import survey_gpus
try:
    print(json.dumps([[each.ordinal, each.uuid, each.free_bytes, sorted(each.peers)] for each in survey_gpus()]))
except DevicesUnavailable as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")

    def run(order, status=0, script=SURVEY):
        environment = os.environ | nvidia.environment(ORDER=order, INIT_STATUS=status)
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=folder))

    return run


def test_memory_follows_the_gpu_and_not_its_number(survey):
    assert survey("321") == [
        [0, "GPU-33333333-3333-3333-3333-333333333333", 3 * GIB, [2]],
        [1, "GPU-22222222-2222-2222-2222-222222222222", 2 * GIB, []],
        [2, "GPU-11111111-1111-1111-1111-111111111111", 1 * GIB, [0]],
    ]
    assert survey("2") == [[0, "GPU-22222222-2222-2222-2222-222222222222", 2 * GIB, []]]


def test_speeds_and_links_are_read_and_what_nvml_hides_keeps_its_default(survey):
    script = "from tandem.placement.hardware.survey import *; "
    script += "print(json.dumps([vars(each.bandwidth) for each in survey_gpus()]))"
    fast, slow, partner = survey("321", script=f"import json; {script}")
    assert (
        fast
        == partner
        == {"memory": pytest.approx(936e9, 1e-3), "pcie": pytest.approx(31.5e9, 1e-3), "nvlink_group": "0"}
    )
    assert slow == {"memory": 900e9, "pcie": pytest.approx(7.88e9, 1e-3), "nvlink_group": None}


def test_a_budget_has_its_gpus_model(survey):
    script = "import json; from tandem.placement.hardware.selection import local_budgets; "
    script += "print(json.dumps([each.gpu_model for each in local_budgets()]))"
    assert survey("31", script=script) == ["NVIDIA Card 3", "NVIDIA Card 1"]


def test_a_budget_says_whether_its_gpu_drives_a_display(survey, monkeypatch):
    monkeypatch.setenv("DESKTOP", "3")
    script = "import json; from tandem.placement.hardware.selection import local_budgets; "
    script += "print(json.dumps([each.drives_display for each in local_budgets()]))"
    assert survey("321", script=script) == [True, False, False]


def test_a_gpu_without_memory_of_its_own_uses_the_hosts(survey):
    script = "from tandem.placement.hardware import survey; survey.available_host_bytes = lambda: 12345; "
    assert survey("51", script=f"{script}print([each.free_bytes for each in survey.survey_gpus()])") == [12345, GIB]


def test_no_gpu_is_no_error_but_a_broken_driver_is(survey):
    assert survey("", status=100) == []
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in survey("1", status=803)
    assert "NVML cannot read the free memory of GPU-4444" in survey("4")


@pytest.mark.gpu
def test_real_gpus_agree_with_torch():
    import torch

    assert len(survey_gpus()) == torch.cuda.device_count()
    for ordinal in range(torch.cuda.device_count()):
        free_bytes, _ = torch.cuda.mem_get_info(ordinal)
        gpu = survey_gpus()[ordinal]
        assert gpu.uuid == f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"
        properties = torch.cuda.get_device_properties(ordinal)
        rate = 2 * 1000 * properties.memory_clock_rate * properties.memory_bus_width / 8
        assert gpu.bandwidth.memory == pytest.approx(rate, 0.05)
        assert abs(gpu.free_bytes - free_bytes) < 64 * MIB


def test_named_gpus_become_budgets_in_the_order_named():
    gpus = [GpuInfo(ordinal, f"GPU-{ordinal}", (ordinal + 1) * 8 * GIB + 256 * MIB) for ordinal in range(3)]
    budgets = DeviceSelection(["cuda:2", "cuda:0", "cuda:2"], device_draft="cuda:1").on_gpus(gpus)
    assert [(each.uuid, each.usable_bytes / GIB, each.draft_only) for each in budgets] == [
        ("GPU-2", 12, False),
        ("GPU-0", 8, False),
        ("GPU-2", 12, False),
        ("GPU-1", 16, True),
    ]
    assert [each.draft_only for each in DeviceSelection(device_draft="cuda:1").on_gpus(gpus)] == [False] * 3


def test_cpu_workers_share_the_host():
    budgets = local_budgets(["cpu:0", "cpu:1", "cpu:2"])
    assert [budget.name for budget in budgets] == ["cpu:0", "cpu:1", "cpu:2"]
    assert sum(budget.usable_bytes for budget in budgets) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("devices", "message"),
    [(["cuda:99"], "no cuda:99"), (["cuda:0", "cpu:0"], "all GPUs or all CPU"), (["gpu0"], "'gpu0' is not a device")],
)
def test_impossible_devices_are_refused(devices, message):
    with pytest.raises(PlanRefused, match=message):
        local_budgets(devices)


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    (tmp_path / "memory.current").write_text(f"{90 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {60 * MIB}\nfile {30 * MIB}\n")
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    assert available_host_bytes(tmp_path) == int(40 * MIB * HOST_SHARE)
    (tmp_path / "memory.max").write_text("max\n")
    assert available_host_bytes(tmp_path) > 100 * MIB
