"""The low-latency all-reduce between real processes: emulated over shared memory, and sharing a GPU if there is one."""

from pathlib import Path

import pytest
import torch

from support.kernels import ranks
from tandem.kernels.runtime.launch import Kernel, compile_for

ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("host", "peer")]


@pytest.fixture(autouse=True)
def leaves_no_shared_memory():
    before = set(Path("/dev/shm").glob("tandem-sum-*"))
    yield
    assert set(Path("/dev/shm").glob("tandem-sum-*")) <= before


@pytest.mark.parametrize("sent_type", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("transport", ["emulated", *ON_A_GPU])
def test_every_rank_gets_the_bits_of_the_sum_in_rank_order(tmp_path, transport, count, sent_type):
    right = ranks.run(ranks.add_many, tmp_path, transport, sent_type, ranks=count, gpu=transport != "emulated")
    assert right == [40] * count


@pytest.mark.parametrize("transport", ON_A_GPU)
def test_a_graph_of_sums_can_be_replayed(tmp_path, transport):
    expected = [[4.0 * (2 * step + 1)] for step in range(5)]
    assert ranks.run(ranks.add_in_a_graph, tmp_path, transport, gpu=True) == [expected] * 2


@pytest.mark.parametrize("transport", ["emulated", ON_A_GPU[0]])
def test_a_rank_that_times_out_stops_with_the_cause_and_no_result(tmp_path, capfd, transport):
    waiting, _ = ranks.run(ranks.abandon, tmp_path, transport, gpu=transport != "emulated")
    assert waiting == 1 if transport == "emulated" else "device-side assert" in waiting
    assert "another rank did not send its part" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("offered", "usual_time", "chosen"),
    [
        (["refused", "lost", "emulated"], 10, ("Unpinned", 2048)),
        (["emulated"], 4, None),
        (["refused"], 10, None),
    ],
)
def test_the_ranks_agree_on_a_transport_that_works_and_wins_on_all(tmp_path, offered, usual_time, chosen):
    assert ranks.run(ranks.choose, tmp_path, offered, usual_time) == [chosen] * 2


@pytest.mark.parametrize("gpu", [(8, 6), (8, 9), (9, 0), (12, 0)], ids=str)
def test_the_kernel_compiles_for_users_gpus(gpu):
    for size in (2, 4):
        source = Kernel("all_reduce.cu", f"all_reduce<2, {size}>", 4).source("PPPPiiii")
        assert compile_for(source, gpu).startswith(b"\x7fELF")
