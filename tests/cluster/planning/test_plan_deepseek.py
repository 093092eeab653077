"""`tandem plan` on a header of DeepSeek-V4-Flash in MXFP4, at its full 145.26 GiB."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from tandem.cluster.cli import main
from tandem.cluster.config import Config
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.cluster.planning.models import Models

GIB = 1 << 30
DS4_GIB = 76.47  # ds4 puts this many weights on the fuller of two GPUs.
EXPERT_ROWS = 2048

write = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/shaped_gguf.py"))["write"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek") / "model.gguf"
    write("deepseek-v4-flash", path, header_only=True)
    return path


@pytest.fixture
def run(model, capsys):
    def run(flags):
        status = main(["plan", "-m", str(model), "-c", "10000", *flags.split()])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    def plan(flags):
        status, out, err = run(f"{flags} --json")
        assert status == 0, err
        return json.loads(out)

    return plan


def experts(shard, layer):
    return range(*(row // EXPERT_ROWS for row in shard["slices"][f"blk.{layer}.ffn_gate_exps.weight"][0]))


@pytest.mark.parametrize("dense_weights", ["auto", "replicated"])
def test_two_gpus_hold_half_the_experts_and_half_the_head_each_and_no_more_than_ds4s(plan, dense_weights):
    made = plan(f"--gpus 2x96GiB -sm tensor --dense-weights {dense_weights}")
    assert [tier["devices"] for tier in made["tiers"]] == [["cuda:0", "cuda:1"]]
    assert all(145.26 / 2 < device["weight_bytes"] / GIB <= DS4_GIB for device in made["devices"])
    first, second = made["shards"]
    assert all((experts(first, at), experts(second, at)) == (range(128), range(128, 256)) for at in range(43))
    assert [shard["slices"]["output.weight"][0] for shard in (first, second)] == [[0, 64640], [64640, 129280]]
    assert (first["slices"]["blk.0.attn_q_b.weight"][0] == [0, 32768]) == (dense_weights == "replicated")


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus 4x48GiB",
        "--gpus 4x48GiB -tp 2",
        "--gpus 8x24GiB",
        "--gpus 8x48GiB -tp 2",
        "--gpus 8x80GiB:nvlink",
        "--gpus 96GiB,80GiB",
        "--gpus 96GiB,48GiB,24GiB",
        "--gpus 2x48GiB+3x32GiB",
    ],
)
def test_every_gpu_is_used_within_its_memory_and_every_expert_is_held_once(plan, flags):
    made = plan(flags)
    named = [item.partition(":")[0] for item in flags.split()[1].replace("+", ",").split(",")]
    assert len(made["shards"]) == sum(int(item.rpartition("x")[0] or 1) for item in named)
    assert all(device["total_bytes"] <= device["usable_bytes"] for device in made["devices"])
    assert [layer for tier in made["tiers"] for layer in range(*tier["layers"])] == list(range(43))
    for tier in made["tiers"]:
        for layer in range(*tier["layers"]):
            assert [each for rank in tier["ranks"] for each in experts(made["shards"][rank], layer)] == list(range(256))


def test_unequal_gpus_take_experts_in_proportion_to_their_memory(plan):
    made = plan("--gpus 141GiB,47GiB -sm tensor")
    assert sum(len(experts(made["shards"][0], at)) for at in range(43)) / 43 / 256 == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("speed", ["", ":768GB/s", ":3.9TB/s"])
def test_auto_pairs_the_gpus_that_share_nvlink_and_says_so(run, speed):
    _, out, _ = run("--gpus " + ",".join(f"48GiB{speed}:nvlink={name}" for name in "abab"))
    assert "2 tiers, each a tensor split over 2" in out
    assert "NVLink carries the all-reduces of cuda:0+cuda:2 and cuda:1+cuda:3" in out
    assert "\nRunner-up  cuda:0" in out


def test_auto_leaves_out_a_slow_gpu_unless_it_is_needed(plan):
    made = plan("--gpus 96GiB:1792GB/s,24GiB:300GB/s,96GiB:1792GB/s")
    assert [device["name"] for device in made["devices"]] == ["cuda:0", "cuda:2"]
    assert any("does not need cuda:1: slow memory" in reason for reason in made["reasons"])
    assert len(plan("--gpus 72GiB:1792GB/s,24GiB:300GB/s,72GiB:1792GB/s")["devices"]) == 3


def test_dense_weights_are_replicated_where_all_reduces_cost_more_than_reading_and_there_is_room(plan):
    fast_gpus_on_a_slow_bus = "--gpus 2x96GiB:8TB/s:pcie3x4 -sm tensor"
    assert plan(fast_gpus_on_a_slow_bus)["dense_weights"] == "replicated"
    assert plan(f"{fast_gpus_on_a_slow_bus} --device-memory 77.5GiB")["dense_weights"] == "split"
    assert plan("--gpus 2x96GiB:8TB/s:nvlink -sm tensor")["dense_weights"] == "split"


def test_dense_weights_are_replicated_only_across_gpus_of_one_model_whatever_their_clocks(model):
    config = Config(model=str(model), split_mode="tensor", ctx_size=10000)
    models = Models(config)

    def dense_weights(gpus, *names):
        budgets = budgets_without_ray(config, parse_gpus(gpus))
        named = [replace(budget, gpu_model=name) for budget, name in zip(budgets, names, strict=True)]
        return models.plan(named).dense_weights

    assert dense_weights("2x96GiB:8TB/s:pcie3x4", "one", "another") == "split"
    assert dense_weights("96GiB:8TB/s:pcie3x4,96GiB:8.1TB/s:pcie3x4", "one", "one") == "replicated"


def test_one_gpu_is_refused_with_what_is_missing(run):
    status, out, err = run("--gpus 96GiB --fit off")
    assert (status, out) == (1, "")
    assert "cuda:0 is short by 5" in err and "has 94.60 GiB" in err
