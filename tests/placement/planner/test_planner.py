"""The choices that the planner makes, on a model shaped like Qwen3-8B."""

import json
from pathlib import Path

import msgspec
import pytest

from support.engines.footprints import dense, idle_gpus, small_drafter
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig, Plan


def plan_for(gib, target=None, draft=None, parallel=64, **options):
    budgets = gib if isinstance(gib[0], DeviceBudget) else idle_gpus([int(size * GIB) for size in gib])
    return make_plan(
        target or dense(), draft, budgets, PlanOptions(EngineConfig(parallel=parallel, prefill_chunk=256), **options)
    )


def weight_shares(plan):
    return [shard.weight_bytes / sum(each.weight_bytes for each in plan.shards) for shard in plan.shards]


def test_two_gpus_in_tensor_mode_use_both_though_one_would_do():
    plan = plan_for([96, 96], split_mode="tensor", ctx_size=10000)
    assert [(tier.devices, tier.layers) for tier in plan.tiers] == [(("cuda:0", "cuda:1"), (0, 36))]
    assert weight_shares(plan) == [0.5, 0.5]


def test_gpus_that_differ_a_little_split_evenly_unless_the_context_needs_every_byte():
    assert weight_shares(plan_for([15.4, 16], ctx_size=32768)) == [0.5, 0.5]
    default = plan_for([15.4, 16])
    assert weight_shares(default) == [0.5, 0.5]
    assert plan_for([15.4, 16], ctx_size=default.largest_ctx_size).ctx_size > default.ctx_size * 1.02


def test_fine_axes_make_up_for_coarse_ones():
    assert weight_shares(plan_for([16] * 3, ctx_size=4096)) == pytest.approx([1 / 3] * 3, abs=0.002)
    assert weight_shares(plan_for([16, 16], tensor_split=[7, 3], ctx_size=4096)) == pytest.approx([0.7, 0.3], abs=0.002)


@pytest.mark.parametrize("gib", [[12, 24], [24, 16, 11], [16, 20, 24, 32]])
@pytest.mark.parametrize("draft", [None, dense(layers=2)], ids=["alone", "drafted"])
def test_the_largest_context_fills_unequal_gpus(gib, draft):
    largest = plan_for(gib, draft=draft, split_mode="tensor").largest_ctx_size
    plan = plan_for(gib, draft=draft, split_mode="tensor", ctx_size=largest)
    assert all(device.total_bytes > 0.99 * device.usable_bytes for device in plan.devices)


def test_layers_follow_explicit_shares_and_a_zero_leaves_a_device_out():
    plan = plan_for([16, 16, 16], split_mode="layer", tensor_split=[3, 0, 1])
    assert [(tier.devices, tier.layers) for tier in plan.tiers] == [(("cuda:0",), (0, 27)), (("cuda:2",), (27, 36))]
    assert [device.name for device in plan.devices] == ["cuda:0", "cuda:2"]


def test_two_tiers_of_two_leave_the_smallest_of_five_gpus_out():
    plan = plan_for([16, 16, 8, 16, 16], tensor_parallel_size=2)
    assert [tier.devices for tier in plan.tiers] == [("cuda:0", "cuda:1"), ("cuda:3", "cuda:4")]


def test_auto_splits_by_layers_only_where_a_tensor_split_does_not_fit():
    one_kv_head = dense(kv_heads=1, group=32)  # Every rank of a tensor split would hold the whole cache.
    assert len(plan_for([8, 8], one_kv_head, ctx_size=100_000).tiers) == 1
    assert len(plan_for([8, 8], one_kv_head, ctx_size=400_000).tiers) == 2


@pytest.mark.parametrize("ctx_size", [8192, None])
@pytest.mark.parametrize("mode", ["tensor", "layer"])
def test_the_drafter_goes_to_the_larger_gpu(ctx_size, mode):
    plan = plan_for([16, 16, 32, 16], draft=small_drafter(), ctx_size=ctx_size, split_mode=mode)
    assert plan.draft.devices == ("cuda:2",)


def test_the_drafter_takes_a_gpu_that_the_target_leaves():
    plan = plan_for([12, 16, 8], draft=small_drafter(), split_mode="none", ctx_size=65536)
    assert (plan.tiers[0].devices, plan.draft.devices) == (("cuda:1",), ("cuda:0",))
    assert [device.name for device in plan.devices] == ["cuda:0", "cuda:1"]


def test_the_split_shifts_only_where_the_drafter_needs_it():
    assert weight_shares(plan_for([6, 6], draft=small_drafter(), ctx_size=2048)) == [0.5, 0.5]
    shifted = plan_for([6, 6], draft=small_drafter(), ctx_size=8192)
    assert weight_shares(shifted)[shifted.draft.parts[0].device] < 0.4
    with pytest.raises(PlanRefused, match="drop -ts"):
        plan_for([6, 6], draft=small_drafter(), ctx_size=8192, tensor_split=[1, 1])


def test_the_default_context_costs_speed_only_until_it_is_useful():
    def default(gib):
        plan = plan_for([gib, gib], dense(max_positions=65536), dense(layers=8), split_mode_draft="none")
        return plan.ctx_size, max(weight_shares(plan)), plan.largest_ctx_size

    ctx_size, share, largest = default(16)  # An even split holds a sequence of full length.
    assert 65536 <= ctx_size < largest and share == 0.5
    ctx_size, share, largest = default(11)  # The split stays balanced.
    assert 32768 <= ctx_size < 65536 < largest and 0.54 < share <= 0.55
    ctx_size, share, largest = default(9)  # A balanced split would hold too little.
    assert 32768 <= ctx_size < largest and share > 0.55


def test_the_default_context_is_no_more_than_can_be_used():
    plan = plan_for([80], parallel=4)
    assert (plan.ctx_size, plan.max_model_len) == (4 * 40960, 40960)
    assert plan_for([80], parallel=4, max_model_len=1000).ctx_size == 4 * 1008
    workers = [DeviceBudget("cpu:0", 32 * GIB), DeviceBudget("cpu:1", 32 * GIB)]
    assert (plan_for(workers).ctx_size, plan_for(workers, max_model_len=16384).ctx_size) == (8192, 16384)


def test_a_refusal_says_how_far_to_raise_the_cap():
    needed = plan_for([24], ctx_size=32768).devices[0].total_bytes
    with pytest.raises(PlanRefused) as refusal:
        plan_for([24], ctx_size=32768, device_memory=8 * GIB)
    assert f"cuda:0 is short by {needed / GIB - 8:.2f} GiB" in str(refusal.value)
    assert f"--device-memory {-(-needed >> 20)}MiB" in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_split": [1, 1]}, "one share for each of 3 devices"),
        ({"tensor_split": [0, 0, 0]}, "at least one above zero"),
        ({"tensor_split": [1, float("nan"), 1]}, "shares of zero or more"),
        ({"tensor_parallel_size": 4}, "4 cannot be made of 3 devices"),
        ({"tensor_parallel_size": 2, "tensor_split": [1, 1, 1]}, "2 cannot be made of 3 devices"),
        ({"tensor_parallel_size": 2, "split_mode": "none"}, "none uses one device"),
        ({"split_mode": "layer", "target": dense(layers=2)}, "3 tiers need a layer each"),
        ({"device_memory": [GIB, GIB]}, "2 sizes for 3 devices"),
        ({"ctx_size": -1}, "--ctx-size must be from 1"),
        ({"max_model_len": 50000}, "model's limit of 40960"),
        ({"max_model_len": 8192, "ctx_size": 4096}, "needs a --ctx-size at least as large"),
        ({"draft": small_drafter(), "device_draft": "cuda:7"}, "cuda:7 is not among the devices"),
        ({"draft": small_drafter(), "device_draft": "cuda:1", "draft_inline": True}, "the leader's device, cuda:0"),
    ],
)
def test_impossible_options_are_refused_by_name(options, message):
    with pytest.raises(PlanRefused, match=message):
        plan_for([16, 16, 16], **options)


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_a_cache_beyond_all_reason_is_refused(mode):
    with pytest.raises(PlanRefused, match="pebibyte"):
        plan_for([16, 16], dense(kv_heads=2**40, group=1), split_mode=mode, ctx_size=4096)


def test_a_plan_from_the_first_release_opens_whole():
    """That release's `tandem plan --json` wrote the file. Only its paths and its lists of slices are shortened."""
    text = Path(__file__).with_name("released_plan.json").read_text()
    written, opened = json.loads(text), json.loads(msgspec.json.encode(msgspec.json.decode(text, type=Plan)))

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return all(holds(*pair) for pair in zip(new, old, strict=True)) if isinstance(old, list) else new == old

    assert holds(opened, written)
