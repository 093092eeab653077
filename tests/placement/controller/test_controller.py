"""A real Ray cluster with four logical GPUs. Only the GPUs' memory is made up."""

import os
from contextlib import contextmanager
from functools import partial

import pytest
import ray
from ray.util.placement_group import placement_group_table

from support.engines.footprints import dense, small_drafter
from support.servers.server import eventually
from tandem.cluster.local_ray import local_ray
from tandem.placement.controller.controller import Controller
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.placement.controller.reservation import SharedGpus
from tandem.placement.hardware.survey import GpuInfo
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import GIB
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig

# These are Ray's ids, by CUDA ordinal. No id equals its ordinal, and one is a UUID.
RAY_IDS = ["2", "GPU-8f3c", "3", "0"]
FREE_GIB = [12, 16, 24, 14]


@ray.remote
class LocationActor:
    def whereabouts(self):
        context = ray.get_runtime_context()
        return {
            "gpus": [str(each) for each in ray.get_gpu_ids()],
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
            "cpus": context.get_assigned_resources().get("CPU", 0),
            "node": context.get_node_id(),
            "group": context.get_placement_group_id(),
        }


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # A cluster that users started themselves narrows each actor's view, unless the actor's options say otherwise.
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(RAY_IDS), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}
    with local_ray(num_gpus=4, num_cpus=1, environment=environment):
        yield


@pytest.fixture(autouse=True)
def nothing_left_held():
    yield
    assert held_groups() == 0


def held_groups():
    return sum(group["state"] != "REMOVED" for group in placement_group_table().values())


def controller(free_gib=FREE_GIB, peers=(), **options):
    gpus = [GpuInfo(at, f"GPU-{at}", free * GIB, frozenset(peers) - {at}) for at, free in enumerate(free_gib)]
    return Controller(probe=lambda: gpus, **options)


def planner(draft=None, target=None, **options):
    options = PlanOptions(EngineConfig(parallel=4, prefill_chunk=256), ctx_size=1024, **options)
    target = target or dense()
    return lambda budgets: make_plan(target, draft, budgets, options)


@contextmanager
def holding(placement):
    try:
        yield placement
    finally:
        placement.release()


def start(*options):
    """Start actors with these options, all at once, and return where each runs."""
    actors = [LocationActor.options(**each).remote() for each in options]
    return ray.get([actor.whereabouts.remote() for actor in actors], timeout=120)


def test_every_process_lands_on_its_gpu_and_the_drafter_on_the_freest_when_grants_are_out_of_order():
    # Ray grants its lowest free GPU. With the first two taken for now, the controller's first grants are 2 and 3.
    other = controller().place(["cuda:0", "cuda:1"], planner())

    @ray.remote(num_cpus=0)
    class Replica:
        def place(self, controller, planner):
            return controller.place(["cuda:0", "cuda:1", "cuda:2", "cuda:3"], planner)

    replica = Replica.remote()
    placing = replica.place.remote(controller(), planner(small_drafter()))
    # Each GPU has a placement group, and the lock is one more.
    while sum(group["state"] == "CREATED" for group in placement_group_table().values()) < 4 + 1:
        assert not ray.get(ray.wait([placing], timeout=0.1)[0])
    other.release()

    with holding(ray.get(placing)) as placement:
        plan = placement.plan
        *shards, drafter = start(*map(placement.shard_options, range(4)), placement.draft_options())
    assert [plan.devices[shard.device].uuid for shard in plan.shards] == ["GPU-0", "GPU-1", "GPU-2", "GPU-3"]
    assert [shard["gpus"] for shard in shards] == [[each] for each in RAY_IDS]
    assert plan.draft.devices == ("cuda:2",)
    assert plan.devices[plan.draft.parts[0].device].uuid == "GPU-2"
    assert (drafter["group"], drafter["gpus"]) == (shards[2]["group"], [])
    assert len({shard["group"] for shard in shards}) == 4
    assert {(each["visible"], each["cpus"]) for each in (*shards, drafter)} == {(",".join(RAY_IDS), 0)}


def test_a_drafter_alone_on_a_gpu_holds_it_and_unused_gpus_go_back():
    placement = controller([12, 16, 14, 15]).place(None, planner(small_drafter(), split_mode="none"))
    with holding(placement):
        assert [device.name for device in placement.plan.devices] == ["cuda:1", "cuda:3"]
        others = {"num_cpus": 0, "num_gpus": 2}
        shard, drafter, other = start(placement.shard_options(0), placement.draft_options(), others)
    assert (shard["gpus"], drafter["gpus"]) == ([RAY_IDS[1]], [RAY_IDS[3]])
    assert set(other["gpus"]) == {RAY_IDS[0], RAY_IDS[2]}


def test_a_gpu_named_twice_is_reserved_once_and_its_memory_divided():
    with holding(controller().place(["cuda:2", "cuda:2"], planner())) as placement:
        assert held_groups() == 1
        first, second = start(placement.shard_options(0), placement.shard_options(1))
        assert placement.peer_access
    assert (first["gpus"], second["gpus"], second["group"]) == ([RAY_IDS[2]], [], first["group"])
    assert 23 * GIB < sum(device.usable_bytes for device in placement.plan.devices) < 24 * GIB


def test_a_draft_device_outside_the_targets_is_reserved_for_the_drafter_only():
    plan = planner(small_drafter(), device_draft="cuda:0")
    with holding(controller().place(["cuda:3", "cuda:1"], plan, device_draft="cuda:0")) as placement:
        assert placement.plan.tiers[0].devices == ("cuda:3", "cuda:1")
        assert start(placement.draft_options())[0]["gpus"] == [RAY_IDS[0]]
        assert not placement.peer_access


def test_a_taken_gpu_is_named_if_asked_for_and_passed_over_if_not():
    with holding(controller().place(["cuda:2"], planner())):
        with pytest.raises(PlanRefused, match=r"did not grant cuda:2 within 2 s.* hold 1 of the node's 4"):
            controller(deadline_seconds=2).place(["cuda:2"], planner())
        with holding(controller(peers=range(4)).place(None, planner())) as rest:
            assert rest.plan.tiers[0].devices == ("cuda:0", "cuda:1", "cuda:3")
            assert rest.peer_access


def test_the_gpus_come_back_when_their_holder_dies():
    @ray.remote(num_cpus=0)
    class Replica:
        def place(self, controller, planner):
            controller.place(None, planner)

    replica = Replica.options(lifetime="detached").remote()  # Serve's replicas are too.
    ray.get(replica.place.remote(controller(), planner()))
    assert held_groups() == 4
    ray.kill(replica)
    with holding(controller().place(None, planner())) as placement:
        assert len(placement.plan.shards) == 4


@pytest.mark.slow
def test_replicas_that_start_together_take_half_each_and_a_successor_takes_what_was_left():
    @ray.remote(num_cpus=0)
    class Replica:
        def place(self, make_controller, planner):
            replica = ReplicaIndex.claim("tandem", 2)
            return replica.index, make_controller(replica=replica).place(None, planner).plan.tiers[0].devices

    gpus = [GpuInfo(at, f"GPU-{at}", 16 * GIB) for at in range(4)]
    arguments = partial(Controller, lambda: gpus), planner(split_mode="tensor")
    replicas = [Replica.options(lifetime="detached").remote() for _ in range(3)]
    first, second = ray.get([replica.place.remote(*arguments) for replica in replicas[:2]])
    assert {first[0], second[0]} == {0, 1}
    assert {first[1], second[1]} == {("cuda:0", "cuda:1"), ("cuda:2", "cuda:3")}
    waiting = replicas[2].place.remote(*arguments)
    ray.kill(replicas[0])
    assert ray.get(waiting) == first
    for replica in replicas[1:]:
        ray.kill(replica)
    eventually(lambda: held_groups() == 0)


def test_a_refusal_leaves_no_gpu_reserved():
    with pytest.raises(PlanRefused, match="cuda:0 is short by"):
        controller([2, 2, 2, 2]).place(None, planner())
    with pytest.raises(PlanRefused, match="no cuda:4: Ray has cuda:0, cuda:1, cuda:2, cuda:3"):
        controller().place(["cuda:4"], planner())
    with pytest.raises(PlanRefused, match="Ray granted cuda:3, but CUDA sees cuda:0, cuda:1"):
        controller([16, 16]).place(["cuda:3"], planner())


def test_cpu_workers_hold_no_gpu_and_may_outnumber_the_cpus():
    tiny = dense(layers=2, hidden=256, feed_forward=512, vocabulary=512)
    placement = controller().place(["cpu:0", "cpu:1"], planner(target=tiny))
    workers = start(placement.shard_options(0), placement.shard_options(1))
    assert [(each["gpus"], each["node"]) for each in workers] == [([], each.node) for each in placement.plan.devices]


def test_models_of_one_process_share_a_gpu_until_the_last_has_left():
    shared, split = SharedGpus(), planner(split_mode="tensor")
    first = controller(shared=shared).place(["cuda:1"], planner())
    owner = LocationActor.options(**first.shard_options(0)).remote()
    where = ray.get(owner.whereabouts.remote(), timeout=120)
    with holding(controller(shared=shared, deadline_seconds=20).place(["cuda:1", "cuda:2"], split)) as second:
        assert held_groups() == len(second.gpus | first.gpus)
        beside = LocationActor.options(**second.shard_options(0)).remote()
        assert ray.get(beside.whereabouts.remote(), timeout=120)["group"] == where["group"]
        first.release()
        assert held_groups() == len(second.gpus)
        assert ray.get(beside.whereabouts.remote(), timeout=120)["group"] == where["group"]
