"""How --split-mode auto uses bandwidths, links and machines."""

import pytest

from support.engines.footprints import dense, small_drafter
from tandem.cluster.planning.gpu_specs import parse_gpus
from tandem.placement.hardware.selection import DeviceSelection, equal_part
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig

LARGE = dense(layers=80, hidden=8192, group=8, feed_forward=28672)  # This is a 70B model in 37 GiB.


def plan_for(gpus, target=None, draft=None, devices=None, **options):
    options = PlanOptions(EngineConfig(parallel=4, prefill_chunk=256), **{"ctx_size": 4096} | options)
    return make_plan(target or dense(), draft, DeviceSelection(devices).budgets(parse_gpus(gpus)), options)


def tiers(plan):
    return [[int(name.removeprefix("cuda:")) for name in tier.devices] for tier in plan.tiers]


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel_size": 2}])
def test_gpus_that_share_nvlink_form_a_tier(flags):
    plan = plan_for("24g:nvlink=a,24g:nvlink=b,24g:nvlink=b,24g:nvlink=a", LARGE, **flags)
    assert tiers(plan) == [[0, 3], [1, 2]]


def test_a_wider_tier_that_is_faster_for_one_sequence_is_shown_as_the_runner_up():
    plan = plan_for("2x24g:nvlink=a,2x24g:nvlink=b", LARGE)
    assert "sends no NVLink GPU's all-reduces over PCIe" in plan.reasons[0]
    assert plan.runner_up.startswith("cuda:0+cuda:1+cuda:2+cuda:3: ")


def test_a_gpu_without_nvlink_is_left_out_or_else_is_a_tier_of_its_own():
    assert tiers(plan_for("24g,2x24g:nvlink", LARGE)) == [[1, 2]]
    assert tiers(plan_for("16g,2x16g:nvlink", LARGE)) == [[0], [1, 2]]


def test_one_tier_takes_all_gpus_on_nvswitch_but_not_on_pcie():
    assert tiers(plan_for("8x80g:3.35TB/s:nvlink", LARGE)) == [list(range(8))]
    assert len(plan_for("8x80g:3.35TB/s", LARGE).tiers) > 1


def runtime_mib(gpus, **options):
    return [shard.runtime_bytes >> 20 for shard in plan_for(gpus, LARGE, **options).shards]


def test_nccls_buffers_are_counted_where_nvlink_has_many_channels():
    bus = runtime_mib("2x80g", split_mode="tensor")
    assert runtime_mib("2x24g:nvlink", split_mode="tensor") == bus
    # An H100 has 24 channels, with three connections of 12 MiB each, and 256 MiB for all-reduces in the switch.
    assert runtime_mib("2x80g:nvlink", split_mode="tensor")[0] >= bus[0] + 24 * 3 * 12 + 256


def test_a_rank_that_sends_to_two_has_a_communicator_for_each():
    sender, *receivers = runtime_mib("16g,2x16g:nvlink")
    assert receivers == [sender, sender]  # Each of those has one for its sender, and one for their all-reduces.


def test_gpus_on_risers_split_by_layers():
    assert tiers(plan_for("2x24g:pcie3x1")) == [[0], [1]]
    assert tiers(plan_for("2x24g:pcie4x8")) == [[0, 1]]


@pytest.mark.parametrize(("bf16", "draft_max", "tensor_from"), [(False, 0, 2), (True, 0, 1), (True, 7, 3)])
def test_a_prompts_bytes_on_the_link_decide_between_the_splits(bf16, draft_max, tensor_from):
    """Sums of half the size suit a link of half the speed. A drafter leaves less decoding for a split to speed up."""
    target = dense(layers=64, hidden=5120, group=5, feed_forward=17408)
    options = PlanOptions(EngineConfig(parallel=4, prefill_chunk=256, draft_max=draft_max, bf16_all_reduce=bf16))
    for index, link in enumerate(["pcie3x1", "pcie3x2", "pcie3x4", "pcie4x4", "pcie4x8"]):
        budgets = DeviceSelection(None).budgets(parse_gpus(f"2x16g:448GB/s:{link}"))
        assert (len(make_plan(target, None, budgets, options).tiers) == 1) == (index >= tensor_from)


def test_a_slow_gpu_is_used_only_if_it_is_needed_or_named():
    gpus = "2x24g:1008GB/s,24g:288GB/s"
    plan = plan_for(gpus, LARGE)
    assert [device.name for device in plan.devices] == ["cuda:0", "cuda:1"]
    assert "the model does not need cuda:2: slow memory, 288 GB/s against 1,008 GB/s" in plan.reasons
    assert len(plan_for(gpus, LARGE, ctx_size=40960).devices) == 3
    assert len(plan_for(gpus, LARGE, devices=["cuda:0", "cuda:1", "cuda:2"]).devices) == 3


def test_a_second_machine_is_used_only_if_it_is_needed_and_no_tier_spans_both():
    assert tiers(plan_for("2x12g+2x24g", LARGE)) == [[2, 3]]
    plan = plan_for("3x12g+2x12g", LARGE)
    assert {device.node for device in plan.devices} == {"machine 1", "machine 2"}
    assert all(len({plan.devices[plan.shards[rank].device].node for rank in tier.ranks}) == 1 for tier in plan.tiers)
    assert tiers(plan_for("3x12g+2x12g", LARGE, split_mode="tensor")) == [[0, 1, 2], [3, 4]]
    assert tiers(plan_for("3x24g+3x24g", LARGE, tensor_parallel_size=2)) == [[0, 1], [3, 4]]
    with pytest.raises(PlanRefused, match="a tier stays inside one machine"):
        plan_for("2x24g+2x24g", tensor_parallel_size=4)


def test_the_drafter_goes_to_another_machine_or_a_slow_gpu_only_for_lack_of_room():
    assert plan_for("16g+12g", draft=small_drafter()).draft.devices == ("cuda:0",)
    assert plan_for("12g,24g:200GB/s", draft=small_drafter()).draft.devices == ("cuda:0",)
    plan = plan_for("7g+4g", draft=small_drafter())
    assert (tiers(plan), plan.draft.devices) == ([[0]], ("cuda:1",))


def test_a_drafters_layers_stay_on_one_machine():
    plan = plan_for("2x16g+2x16g", draft=small_drafter(), split_mode="tensor", split_mode_draft="layer")
    assert sorted(plan.draft.devices) == ["cuda:2", "cuda:3"]


def test_a_replica_takes_gpus_of_one_machine_and_one_nvlink():
    def part(gpus, parts):
        return [gpu.ordinal for machine in equal_part(parse_gpus(gpus), parts) for gpu in machine.gpus]

    assert part("24g:nvlink=a,24g:nvlink=b,24g:nvlink=a,24g:nvlink=b", 2) == [0, 2]
    assert part("24g+3x24g", 2) == [1, 2]
    assert part("24g+24g+24g+24g", 2) == [0, 1]


@pytest.mark.parametrize(
    ("gpus", "cause"),
    [
        ("24g:fast", "'fast' is neither a memory speed"),
        ("24g:0GB/s", "neither a memory speed"),
        ("24g:pcie4x3", "neither a memory speed"),
        ("2x24g+", "machine 2 has no GPU"),
        (":nvlink", "empty"),
        ("1000x24g", "more than 64 GPUs"),
    ],
)
def test_a_wrong_description_is_refused_by_name(gpus, cause):
    with pytest.raises(ValueError, match=cause):
        parse_gpus(gpus)


def test_a_description_may_be_typed_loosely():
    ((first, second),) = (machine.gpus for machine in parse_gpus("24 GB: 1.8 TB/s : PCIe 5.0 x8 / 16GiB:NVLink"))
    assert (first.total_bytes, first.bandwidth.memory, second.bandwidth.nvlink_group) == (24 << 30, 1.8e12, "")
    assert first.bandwidth.pcie == pytest.approx(31.5e9, rel=0.01)
