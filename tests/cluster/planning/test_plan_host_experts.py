"""Plans with experts in host RAM, from the headers of real models' shapes."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.cluster.planning.models import Models
from tandem.cluster.planning.plan_table import format_plan
from tandem.placement.schema.devices import GIB, MIB
from tandem.placement.schema.options import DoesNotFit, PlanRefused
from tandem.placement.schema.plan import Plan

ALL = tuple(range(30))


def header(model, folder):
    script, path = Path(__file__).parents[3] / "benchmarks/shaped_gguf.py", folder / "model.gguf"
    subprocess.run([sys.executable, script, model, path, "--header-only"], check=True)
    return path


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return header("gemma4-26b-a4b", tmp_path_factory.mktemp("shaped"))


@pytest.fixture(scope="module")
def plan(gemma):
    def run(flags, gpus="12GiB", ram=0):
        config = Config.parse(parse_command_line(["llama-server", "-m", str(gemma), *shlex.split(flags)]).settings)
        machines = gpus and [replace(each, host_bytes=ram) for each in parse_gpus(gpus)]
        return Models(config).plan(budgets_without_ray(config, machines))

    return run


def free_bytes(plan):
    return [device.usable_bytes - device.total_bytes for device in plan.devices]


def test_a_pasted_cpu_moe_line_plans_on_a_12_gib_card(plan, gemma):
    made = plan("-ngl 99 --cpu-moe -c 4096")
    (shard,) = made.shards
    assert made.host_expert_layers == ALL and made.ctx_size == 4096 and made.engine_config.prefill_chunk > 2048
    # A GPU pads the rows of down from 704 columns to whole pieces.
    assert 1 <= (shard.host_bytes + shard.weight_bytes) / gemma.stat().st_size < 1.05 and shard.weight_bytes < 2 * GIB
    assert GIB <= free_bytes(made)[0] < GIB + shard.pool_bytes / shard.pool_slots
    assert msgspec.json.decode(msgspec.json.encode(made), type=Plan) == made
    text = format_plan(made)
    assert " ".join(text.splitlines()[3].split()[3:]) == "weights pool cache scratch runtime total free host"
    assert "those of 30 layers are in host RAM" in text and f"{shard.host_bytes / GIB:.2f} GiB of pinned" in text


def test_experts_move_only_if_the_model_does_not_fit_and_the_kv_cache_is_then_bounded(plan):
    resident, moved = plan("", "24GiB"), plan("")
    assert not resident.host_expert_layers and resident == plan("--fit off", "24GiB")
    assert "pool" not in format_plan(resident) and moved.host_expert_layers == ALL
    assert 32768 <= moved.ctx_size <= moved.largest_ctx_size / 2 and moved.shards[0].pool_bytes > 3 * GIB
    assert plan(f"-c {moved.largest_ctx_size}").ctx_size == moved.largest_ctx_size


def test_a_context_that_the_resident_model_cannot_hold_moves_them_too(plan):
    asked = plan("-np 1", "20GiB").largest_ctx_size + 64
    for flag in ("-c", "-fitc"):
        made = plan(f"-np 1 {flag} {asked}", "20GiB")
        assert made.host_expert_layers and made.ctx_size >= asked


def test_fit_off_refuses_and_a_partial_ngl_allows_it_again(plan, caplog):
    with pytest.raises(PlanRefused, match=r"(?s)cuda:0 is short by.*drop --fit off"):
        plan("--fit off -ngl 99")
    assert not caplog.text and plan("--fit off -ngl 20").host_expert_layers == ALL
    assert "-ngl 20: the dense weights of every layer stay on the GPU" in caplog.text


@pytest.mark.parametrize(
    ("flags", "layers", "note"),
    [
        ("-ncmoe 3", (0, 1, 2), ""),
        ("--n-cpu-moe 999", ALL, ""),
        ("-ot .ffn_.*_exps.=CPU", ALL, ""),
        (r"-ot 'blk\.(4|2[89])\.ffn_down_exps=cpu' -ot 'blk\.7\..*exps=CPU' -ncmoe 1", (0, 4, 7, 28, 29), ""),
        (r"-ot 'blk\.[1-9]\d?\.ffn_down_exps=CUDA0,down_exps=CPU'", (0,), "chooses the device of these tensors"),
        (r"-ot 'blk\.5\.ffn_(down|norm)=CPU'", (5,), "not moved: blk.N.ffn_"),
        (r"-ot 'blk\.[0-5]\.ffn.*exps=CUDA0' -ncmoe 8", (6, 7), "chooses the device of these tensors"),
        ("-ot per_layer_token_embd=CPU", (), "matches no tensor"),
    ],
)
def test_flags_name_the_layers(plan, caplog, flags, layers, note):
    assert plan(f"{flags} -c 4096", "24GiB").host_expert_layers == layers
    assert note in caplog.text and bool(note) == bool(caplog.text)


def test_a_lookup_table_that_ot_names_is_in_host_ram_without_a_warning(tmp_path, caplog):
    config = Config.parse({"model": str(header("gemma4-e4b", tmp_path)), "override_tensor": "per_layer_token_embd=CPU"})
    assert Models(config).plan(budgets_without_ray(config, parse_gpus("12GiB"))).shards[0].host_bytes > 2 * GIB
    assert not caplog.text


def test_too_few_named_layers_are_added_to_and_the_plan_says_how_many_would_do(plan):
    flags = "-c 4096 -ub 2048 -ncmoe"
    made = plan(f"{flags} 2")
    count = int(re.search(r"--fit moves more; --n-cpu-moe (\d+) would be enough", format_plan(made))[1])
    assert made.host_expert_layers == plan(f"{flags} {count - 1}").host_expert_layers == ALL
    assert (enough := plan(f"{flags} {count}")).host_expert_layers == ALL[:count] and not enough.reasons
    assert f"--n-cpu-moe {count}" in remedies(plan, f"{flags} 2 --fit off")


def remedies(plan, flags, **machine):
    with pytest.raises(DoesNotFit) as refusal:
        plan(flags, **machine)
    return [line.strip() for line in str(refusal.value).partition("makes it fit:\n")[2].splitlines()]


@pytest.mark.parametrize(
    ("flags", "cause", "machine"),
    [
        ("-c 32768", "-ub 65536", {}),
        ("-c 32768", "-np 64", {}),
        ("-c 32768", "--fit-target 8000", {}),
        ("-c 4096", "--moe-cache-mib 6000", dict(ram=13 * GIB)),
        ("-c 4096", "--n-cpu-moe 29", dict(ram=13 * GIB)),
    ],
    ids=str,
)
def test_a_refusal_names_the_flag_without_which_the_model_fits(plan, flags, cause, machine):
    assert plan(flags, **machine) and f"drop {cause.split()[0]}" in remedies(plan, f"{flags} {cause}", **machine)


def test_short_ram_is_offered_only_remedies_that_fit(plan):
    offered = remedies(plan, "-c 200000", ram=13 * GIB)
    assert offered == ["-c 131072", "-ctk q8_0 -ctv q8_0"]
    assert all(plan(f"-c 200000 {each}", ram=13 * GIB) for each in offered)
    assert remedies(plan, "-c 4096 -cmoe", ram=6 * GIB) == []


def test_a_remedy_leaves_room_for_a_snapshot(plan):
    ram = int(12.5 * GIB)
    (smaller,) = (each for each in remedies(plan, "-c 262144", ram=ram) if each.startswith("-c "))
    assert plan(smaller, ram=ram).engine_config.snapshots


def test_the_offered_n_cpu_moe_counts_the_layers_that_ot_keeps_on_the_gpu(plan):
    kept = r"-ot 'blk\.[0-5]\.ffn.*exps=CUDA0'"
    (offered,) = (each for each in remedies(plan, f"{kept} -ncmoe 2 --fit off") if "--n-cpu-moe" in each)
    assert plan(f"{kept} {offered} --fit off").host_expert_layers == ALL[6 : int(offered.split()[1])]
    text = format_plan(plan(f"{kept} -ot exps=CPU -c 200000"))
    assert "--fit moves more" in text and "would be enough" not in text


@pytest.mark.parametrize("flag", ["--fit off", "--fit-target 6000"])
def test_two_changes_are_offered_if_no_single_one_fits(plan, flag):
    drop = f", and drop {flag.removesuffix(' 6000')}"
    (offered,) = (each for each in remedies(plan, f"-c 262144 {flag}", gpus="8GiB") if each.endswith(drop))
    assert plan(offered.removesuffix(drop), "8GiB").ctx_size > 65536


def test_a_q8_0_cache_that_does_not_fit_is_offered_q4_0(plan):
    flags = f"-c {plan('-ctk q8_0', '8GiB').largest_ctx_size + 64}"
    assert "-ctk q4_0 -ctv q4_0" in remedies(plan, f"{flags} -ctk q8_0", gpus="8GiB")


def test_two_gpus_take_the_split_that_holds_fit_ctx(plan):
    assert plan("-c 0", "2x8GiB").ctx_size == plan("-fitc 262144", "2x8GiB").ctx_size == 262_144


def test_the_largest_context_is_that_of_the_plans_own_split(plan):
    made, short = plan("-c 131072", "2x8GiB"), plan("-c 131072 -ub 2048", "2x8GiB")
    assert (made.dense_weights, short.dense_weights) == ("split", "replicated")
    assert plan(f"-c {made.largest_ctx_size}", "2x8GiB")
    assert remedies(plan, f"-c {made.largest_ctx_size + 64}", gpus="2x8GiB")


def test_dropping_fit_off_is_offered_only_if_the_model_then_fits_beside_fit_target(plan):
    flags, ram = "-c 4096 --fit-target 3500", 13 * GIB
    assert "drop --fit-target" in remedies(plan, flags, ram=ram)
    assert "drop --fit off" not in remedies(plan, f"{flags} --fit off", ram=ram)
    assert "drop --fit off" in remedies(plan, "-c 4096 --fit off", ram=ram)


@pytest.mark.parametrize(("gpu", "chunk"), [("11GiB", 4096), ("12GiB", 8192)])
def test_a_longer_chunk_may_take_pool_for_its_scratch_memory_but_little_for_its_windows(plan, gpu, chunk):
    """With 8,192 tokens, the pool keeps 54% and 61%. Together with the scratch memory it keeps 79% and 82%."""
    assert plan("-cmoe -c 4096", gpu).engine_config.prefill_chunk == chunk


def test_a_longer_chunk_takes_nothing_from_fit_ctx_or_from_the_largest_context(plan):
    default, short = plan(""), plan("-ub 2048")
    assert default.engine_config.prefill_chunk > 2048 and default.largest_ctx_size == short.largest_ctx_size
    assert plan(f"-fitc {short.largest_ctx_size}").ctx_size == short.largest_ctx_size


def test_a_context_of_0_is_the_models_full_length_if_experts_are_in_host_ram(plan):
    assert plan("").ctx_size < plan("-c 0").ctx_size == 262_144
    assert plan("-c 0", "20GiB") == plan("", "20GiB")


def test_the_pool_has_the_size_asked_for_over_all_gpus_and_at_least_two_layers(plan):
    shards = plan("-cmoe --moe-cache-mib 6000 -ts 2,1 -sm tensor", "2x12GiB").shards
    shares = [6000 * each.host_bytes / sum(each.host_bytes for each in shards) for each in shards]
    assert [each.pool_bytes / MIB for each in shards] == pytest.approx(shares, abs=5) and shares[0] > 3900
    assert plan("-cmoe --moe-cache-mib 0").shards[0].pool_slots == 2 * 128
    assert plan("-ncmoe 3 --moe-cache-mib 20GiB", "24GiB").shards[0].pool_slots == 3 * 128
    with pytest.raises(PlanRefused, match=r"(?s)even with the experts of 30 layers in host RAM.*drop --moe-cache-mib"):
        plan("-cmoe --moe-cache-mib 12000")


def test_fit_target_leaves_its_margin_on_each_gpu(plan):
    plain, made = (plan(f"-cmoe -c 4096 -ub 512 {flag}", "2x8GiB") for flag in ("", "-fitt 2048,100"))
    changes = [(a.total_bytes - b.total_bytes) / MIB for a, b in zip(made.devices, plain.devices, strict=True)]
    assert changes == pytest.approx([-1024, 924], abs=10)


def test_a_pool_that_fills_the_gpu_is_not_reported_as_a_limit_of_the_split(plan):
    plans = (plan(f"--cpu-moe --fit-target 0 -c {size}") for size in range(4096, 5120, 64))
    made = next(each for each in plans if free_bytes(each)[0] < each.page_bytes)
    assert made.ctx_size < made.largest_ctx_size
    assert "split" not in format_plan(made).partition("Context")[2]


def test_short_ram_keeps_layers_on_the_gpu_or_refuses(plan):
    made = plan("-c 4096", ram=13 * GIB)
    pinned, config = made.shards[0].host_bytes, made.engine_config
    assert 10 < len(made.host_expert_layers) < 30
    assert pinned + config.snapshots * made.snapshot_bytes + config.host_pages * made.page_bytes <= 12 * GIB
    with pytest.raises(PlanRefused, match=r"(?s)host of cuda:0 is short by .*has 6.00 GiB.*Free some RAM"):
        plan("-c 4096", ram=6 * GIB)
    with pytest.raises(PlanRefused, match=r"(?s)experts of 30 layers.*drop --cpu-moe"):
        plan("-c 4096 -cmoe", ram=13 * GIB)


@pytest.mark.parametrize("mode", ["auto", "tensor", "layer"])
def test_each_rank_has_its_own_store_and_pool(plan, mode):
    made, alone = plan(f"-sm {mode} -c 4096", "2x8GiB"), plan("-c 4096")
    assert len(made.tiers) == (2 if mode == "layer" else 1) and all(each.pool_slots for each in made.shards)
    assert sum(each.host_bytes for each in made.shards) == alone.shards[0].host_bytes


def test_config_keys_mean_what_the_flags_do():
    keys = dict(cpu_moe=True, n_cpu_moe=2, override_tensor=["a=CPU", "b=CUDA0"], moe_cache_mib="2GiB", fit=False)
    keys |= dict(fit_target=[512, 256], fit_ctx="8k", n_gpu_layers=0)
    line = "-cmoe -ncmoe 2 -ot a=CPU -ot b=CUDA0 --moe-cache-mib 2048 -fit off -fitt 512,256 -fitc 8192 -ngl 0"
    config = Config.parse({"model": "m", **keys})
    assert config == Config.parse(parse_command_line(["m", *line.split()]).settings) and config.device == ("cpu:0",)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-ot exps", "not a rule such as"),
        ("-ot (exps=CPU", "regular expression"),
        ("-ot [[:digit:]]=CPU", "POSIX character class"),
        ("-ngl some", "whole number"),
        ("-ngl 0", "-ngl 0 asks for the CPU"),
    ],
)
def test_a_malformed_value_is_refused(plan, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        plan(flags)
