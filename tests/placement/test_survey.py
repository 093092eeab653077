"""The survey against stand-ins for NVIDIA's two libraries, which number three cards differently; and on a real GPU."""

import json
import os
import subprocess
import sys

import pytest

from support import nvidia
from tandem.placement.devices import GIB, MIB
from tandem.placement.host import HOST_SHARE, available_host_bytes
from tandem.placement.planner import PlanRefused
from tandem.placement.request import Request, local_offers
from tandem.placement.survey import Card, survey_cards

SURVEY = """
import json
from tandem.placement.survey import DevicesUnavailable, survey_cards
try:
    print(json.dumps([[each.ordinal, each.uuid, each.free_bytes, sorted(each.peers)] for each in survey_cards()]))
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


def test_memory_follows_the_card_and_not_its_number(survey):
    assert survey("321") == [
        [0, "GPU-33333333-3333-3333-3333-333333333333", 3 * GIB, [2]],
        [1, "GPU-22222222-2222-2222-2222-222222222222", 2 * GIB, []],
        [2, "GPU-11111111-1111-1111-1111-111111111111", 1 * GIB, [0]],
    ]
    assert survey("2") == [[0, "GPU-22222222-2222-2222-2222-222222222222", 2 * GIB, []]]


def test_speeds_and_links_are_read_and_what_nvml_hides_keeps_its_default(survey):
    script = "from tandem.placement.survey import *; print(json.dumps([vars(each.speed) for each in survey_cards()]))"
    fast, slow, partner = survey("321", script=f"import json; {script}")
    assert fast == partner == {"memory": pytest.approx(936e9, 1e-3), "bus": pytest.approx(31.5e9, 1e-3), "island": "0"}
    assert slow == {"memory": 900e9, "bus": pytest.approx(7.88e9, 1e-3), "island": None}


def test_a_card_without_memory_of_its_own_offers_the_hosts(survey):
    script = "from tandem.placement import survey; survey.available_host_bytes = lambda: 12345; "
    assert survey("51", script=f"{script}print([each.free_bytes for each in survey.survey_cards()])") == [12345, GIB]


def test_no_card_is_no_error_but_a_broken_driver_is(survey):
    assert survey("", status=100) == []
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in survey("1", status=803)
    assert "NVML cannot read the free memory of GPU-4444" in survey("4")


@pytest.mark.gpu
def test_real_cards_agree_with_torch():
    import torch

    assert len(survey_cards()) == torch.cuda.device_count()
    for ordinal in range(torch.cuda.device_count()):
        free_bytes, _ = torch.cuda.mem_get_info(ordinal)
        card = survey_cards()[ordinal]
        assert card.uuid == f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"
        properties = torch.cuda.get_device_properties(ordinal)
        rate = 2 * 1000 * properties.memory_clock_rate * properties.memory_bus_width / 8
        assert card.speed.memory == pytest.approx(rate, 0.05)
        assert abs(card.free_bytes - free_bytes) < 64 * MIB


def test_named_cards_become_offers_in_the_order_named():
    cards = [Card(ordinal, f"GPU-{ordinal}", (ordinal + 1) * 8 * GIB + 256 * MIB) for ordinal in range(3)]
    offers = Request(["cuda:2", "cuda:0", "cuda:2"], device_draft="cuda:1").on_cards(cards)
    assert [(each.uuid, each.usable_bytes / GIB, each.draft_only) for each in offers] == [
        ("GPU-2", 12, False),
        ("GPU-0", 8, False),
        ("GPU-2", 12, False),
        ("GPU-1", 16, True),
    ]
    assert [each.draft_only for each in Request(device_draft="cuda:1").on_cards(cards)] == [False] * 3


def test_cpu_workers_share_the_host():
    offers = local_offers(["cpu:0", "cpu:1", "cpu:2"])
    assert [offer.name for offer in offers] == ["cpu:0", "cpu:1", "cpu:2"]
    assert sum(offer.usable_bytes for offer in offers) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("devices", "message"),
    [(["cuda:99"], "no cuda:99"), (["cuda:0", "cpu:0"], "all GPUs or all CPU"), (["gpu0"], "'gpu0' is not a device")],
)
def test_impossible_devices_are_refused(devices, message):
    with pytest.raises(PlanRefused, match=message):
        local_offers(devices)


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    (tmp_path / "memory.current").write_text(f"{90 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {60 * MIB}\nfile {30 * MIB}\n")
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    assert available_host_bytes(tmp_path) == int(40 * MIB * HOST_SHARE)
    (tmp_path / "memory.max").write_text("max\n")
    assert available_host_bytes(tmp_path) > 100 * MIB
