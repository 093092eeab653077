"""Which routes are tried, and what a rank tells NCCL and torch before it creates its process group."""

import os
import threading
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tandem.cluster.cli.doctor.collectives import one_tier
from tandem.placement.schema.devices import DeviceBudget
from tandem.workers.distributed import collectives
from tandem.workers.distributed.channel import Rendezvous
from tandem.workers.distributed.collectives import CollectiveError, Collectives
from tandem.workers.distributed.routes import GPU_ROUTES, after_failure, routes_for

WITHOUT_PEERS = ["shared memory", "/dev/shm", "/dev/shm without cuMem", "sockets"]


@pytest.fixture(autouse=True)
def clean_environment():
    kept = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


def plan_on(*names):
    return one_tier([DeviceBudget(name, 1) for name in names])


def names(routes):
    return [str(route) for route in routes]


@pytest.mark.parametrize(
    ("peer_access", "variables", "expected"),
    [
        (True, {}, ["peer access", *WITHOUT_PEERS]),
        (False, {}, WITHOUT_PEERS),
        (True, {"NCCL_P2P_DISABLE": "1"}, WITHOUT_PEERS),
        (True, {"NCCL_CUMEM_ENABLE": "0"}, ["peer access", *WITHOUT_PEERS]),
        (False, {"NCCL_CUMEM_HOST_ENABLE": "0"}, WITHOUT_PEERS[1:]),
    ],
)
def test_routes_that_the_gpus_or_the_user_rule_out_are_skipped(peer_access, variables, expected):
    os.environ.update(variables)
    assert names(routes_for(plan_on("cuda:0", "cuda:1"), peer_access)) == expected


def test_cpu_workers_and_lone_gpus_on_several_machines_have_one_route():
    plan = plan_on("cuda:0", "cuda:0")
    apart = replace(
        plan, devices=tuple(replace(each, node=node) for each, node in zip(plan.devices, "ab", strict=True))
    )
    assert names(routes_for(apart, True)) == ["the network"]
    assert names(routes_for(plan_on("cpu:0", "cpu:1"), True)) == ["gloo"]


def test_a_low_latency_all_reduce_that_keeps_failing_loses_peer_access_and_is_then_dropped():
    routes = after_failure(GPU_ROUTES, in_custom_all_reduce=True)
    assert names(routes) == WITHOUT_PEERS
    routes = after_failure(routes, in_custom_all_reduce=True)
    assert names(routes) == [f"{name}, without the low-latency all-reduce" for name in WITHOUT_PEERS]
    assert after_failure(routes, in_custom_all_reduce=True) == routes[1:]


def join(monkeypatch, devices, rank, route, init_process_group):
    """Join as one rank on GPUs that do not exist, as far as the creation of the process group."""
    monkeypatch.setattr(collectives.dist, "TCPStore", mock.Mock())
    monkeypatch.setattr(collectives.dist, "init_process_group", init_process_group)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    rendezvous = Rendezvous(host="127.0.0.1", port=0, store_port=0, secret=b"")
    Collectives().join(plan_on(*devices), rank, rendezvous, torch.device(devices[rank]), route)


def seen_by_torch(monkeypatch, devices, rank, route):
    seen = {}

    def init_process_group(backend, **options):
        seen.update(os.environ, backend=backend, current=torch.cuda.set_device.call_args.args[0])
        raise RuntimeError("unhandled cuda error")

    with pytest.raises(CollectiveError, match="unhandled cuda error"):
        join(monkeypatch, devices, rank, route, init_process_group)
    return seen


@pytest.mark.parametrize("ordinals", [(1, 0), (2, 3), (0, 2, 1, 3)])
def test_each_rank_is_bound_to_its_planned_gpu_under_both_of_torchs_backends(monkeypatch, ordinals):
    """torch 2.15's release notes: the new backend takes LOCAL_RANK, and the earlier one the tensors' GPU."""
    for rank, ordinal in enumerate(ordinals):
        seen = seen_by_torch(monkeypatch, [f"cuda:{each}" for each in ordinals], rank, GPU_ROUTES[0])
        assert (seen["backend"], seen["TORCH_DIST_USE_NCCL2"]) == ("nccl", "0")
        assert (seen["LOCAL_RANK"], seen["current"]) == (str(ordinal), torch.device("cuda", ordinal))


def test_each_route_turns_off_one_more_of_nccls_features(monkeypatch):
    switches = ["NCCL_P2P_DISABLE=1", "NCCL_CUMEM_HOST_ENABLE=0", "NCCL_CUMEM_ENABLE=0", "NCCL_SHM_DISABLE=1"]
    for count, route in enumerate(GPU_ROUTES):
        with mock.patch.dict(os.environ):
            seen = seen_by_torch(monkeypatch, ["cuda:0", "cuda:1"], 0, route)
        assert {f"{name}={value}" for name, value in seen.items()} & set(switches) == set(switches[:count])


def test_creating_the_process_group_has_a_deadline(monkeypatch):
    monkeypatch.setattr(collectives, "_CHECK_SECONDS", 0.01)
    released = threading.Event()

    def hang(backend, **options):
        released.wait()
        raise RuntimeError("released")

    try:
        with pytest.raises(CollectiveError, match="did not finish"):
            join(monkeypatch, ["cuda:0", "cuda:1"], 0, GPU_ROUTES[0], hang)
    finally:
        released.set()
