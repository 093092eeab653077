"""Random models on one to eight unequal devices, checked by a recount that shares no code with the planner."""

import math
import random
import re
from dataclasses import replace
from functools import cache

import msgspec
import pytest

from support.engines.footprints import dense
from tandem.placement.memory import runtime
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import MIB, DeviceBudget
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig, Plan

SEEDS = range(400)


def random_model(rng, layers):
    return dense(
        layers=layers,
        hidden=rng.choice([768, 4096, 8192]),
        kv_heads=rng.choice([1, 2, 3, 8, 16]),
        group=rng.choice([1, 3, 4, 7]),
        head_size=rng.choice([64, 80, 128]),
        feed_forward=rng.choice([768, 4864, 28672]),
        vocabulary=rng.choice([100, 32001, 151936]),
        tied=rng.random() < 0.5,
        bits=rng.choice([4.5, 6.5625, 16]),
        block=rng.choice([32, 256]),
        max_positions=rng.choice([2048, 131072]),
    )


def random_case(seed):
    rng = random.Random(seed)

    def sometimes(value, chance=0.2):
        return value if rng.random() < chance else None

    count, kind = seed % 8 + 1, rng.choice(["cuda"] * 4 + ["cpu"])
    target = random_model(rng, rng.randint(count, 12))
    draft = sometimes(random_model(rng, rng.randint(1, 4)), 0.6)
    budgets = [
        DeviceBudget(f"{kind}:{index}", int(2 ** rng.uniform(30.5, 34)), f"id-{index}") for index in range(count)
    ]
    mode = rng.choice(["auto", "none", "tensor", "layer"])
    shares = [rng.choice([0, 1, 1, 2.5, 7]) for _ in budgets]
    width = sometimes(rng.randint(1, count), 0.4) if mode != "none" else None
    inline = bool(draft and sometimes(True))
    options = PlanOptions(
        EngineConfig(parallel=rng.choice([1, 4, 64]), prefill_chunk=256),
        split_mode=mode,
        tensor_parallel_size=width,
        tensor_split=sometimes(shares) if any(shares) and not width else None,
        ctx_size=sometimes(int(2 ** rng.uniform(11, 21)), 0.6),
        max_model_len=sometimes(2000),
        device_memory=sometimes(rng.choice([3000 * MIB, [rng.randint(2000, 9000) * MIB for _ in budgets]])),
        device_draft=sometimes(rng.choice(budgets).name) if draft and not inline else None,
        draft_inline=inline,
        split_mode_draft=rng.choice(["auto", "auto", "none", "none" if inline else "layer"]),
    )
    return target, draft, budgets, options


@cache
def outcomes():
    plans, refusals = [], []
    for case in map(random_case, SEEDS):
        try:
            plans.append((case, make_plan(*case)))
        except PlanRefused as refusal:
            refusals.append((case, str(refusal)))
    assert len(plans) > 150 and len(refusals) > 50
    return plans, refusals


@pytest.fixture
def plans():
    return outcomes()[0]


def stages_of(model, layers, home=None):
    """A drafter's embedding and LM head are in its first part."""
    embeds, predicts = (layers[0] == 0, layers[1] == len(model.layers)) if home is None else (home, home)
    return [model.embedding] * embeds + list(model.layers[slice(*layers)]) + [model.head] * predicts


def weights_of(model, layers, home=None):
    return {weight.name: weight for stage in stages_of(model, layers, home) for weight in stage.weights}


def parts_of(plan):
    return plan.draft.parts if plan.draft else ()


def recount(model, process, plan):
    weight_bytes = cache_bytes = 0
    home = process is plan.draft.parts[0] if any(process is part for part in parts_of(plan)) else None
    stages = stages_of(model, process.layers, home)
    for name, weight in weights_of(model, process.layers, home).items():
        rows, columns = range(*process.slices[name].rows), range(*process.slices[name].columns)
        if rows and columns:
            blocks = columns[-1] // weight.block - columns[0] // weight.block + 1
            width = math.ceil(blocks * weight.block / weight.column_multiple) * weight.column_multiple
            height = math.ceil(len(rows) / weight.row_multiple) * weight.row_multiple
            weight_bytes += math.ceil(height * width * weight.bits / 8)
            if name.endswith((".k", ".v")):
                cache_bytes += 2 * len(rows) * plan.ctx_size
    scratch_bytes = max(stage.scratch_bytes for stage in stages) + model.fixed_bytes
    scratch_bytes += model.head_fixed_bytes * (stages[-1] is model.head)
    return weight_bytes, cache_bytes, scratch_bytes + model.bytes_per_position * plan.max_model_len


def runtime_of(plan, process):
    is_drafter = any(process is part for part in parts_of(plan))
    if is_drafter and plan.draft.inline:
        return 0
    if plan.devices[0].kind == "cpu":
        return runtime.CPU_PROCESS_BYTES
    if is_drafter or len(plan.shards) == 1:
        return runtime.CUDA_PROCESS_BYTES
    width = sum(shard.layers == process.layers for shard in plan.shards)
    next_width = sum(shard.layers[0] == process.layers[1] for shard in plan.shards)
    communicators = {1: 0, 2: 1}.get(len(plan.tiers), 2) + (width > 1) + len(range(width, next_width, width))
    return runtime.CUDA_PROCESS_BYTES + communicators * runtime.NCCL_COMMUNICATOR_BYTES


def memory_of(budgets, options):
    caps = options.device_memory or math.inf
    caps = caps if isinstance(caps, list) else [caps] * len(budgets)
    return {budget.name: min(budget.usable_bytes, cap) for budget, cap in zip(budgets, caps, strict=True)}


def fixing_the_layout(options, plan):
    """Return options that allow only this plan's layout. No flag asks for tiers of unequal widths."""
    if options.split_mode != "auto" or options.tensor_parallel_size:
        return options
    width, *others = {len(tier.ranks) for tier in plan.tiers}
    return None if others else replace(options, tensor_parallel_size=width)


def assert_tiles(ranges, extent):
    assert [start for start, _ in ranges] == [0] + [stop for _, stop in ranges[:-1]]
    assert ranges[-1][1] == extent and all(start <= stop for start, stop in ranges)


def test_tiers_hold_every_layer_once_and_every_device_has_a_process(plans):
    for (target, *_), plan in plans:
        assert_tiles([tier.layers for tier in plan.tiers], len(target.layers))
        assert [rank for tier in plan.tiers for rank in tier.ranks] == list(range(len(plan.shards)))
        for tier in plan.tiers:
            assert tier.layers[1] > tier.layers[0]
            assert {plan.shards[rank].layers for rank in tier.ranks} == {tier.layers}
            assert tuple(plan.devices[plan.shards[rank].device].name for rank in tier.ranks) == tier.devices
        hosts = [shard.device for shard in plan.shards]
        assert len(set(hosts)) == len(hosts)
        assert {*hosts, *(part.device for part in parts_of(plan))} == set(range(len(plan.devices)))


def test_every_weight_is_covered_exactly(plans):
    for (target, *_), plan in plans:
        for tier in plan.tiers:
            weights, shards = weights_of(target, tier.layers), [plan.shards[rank] for rank in tier.ranks]
            assert all(shard.slices.keys() == weights.keys() for shard in shards)
            for name, weight in weights.items():
                for along, extent in (("rows", weight.rows), ("columns", weight.columns)):
                    ranges = [getattr(shard.slices[name], along) for shard in shards]
                    if weight.shard is None or weight.shard.along != along:
                        assert set(ranges) == {(0, extent)}
                        continue
                    filled = [each for each in ranges if each[1] > each[0]]
                    assert len(filled) == min(len(shards), weight.shard.axis.units)
                    assert all(start % weight.shard.size == 0 for start, _ in filled)
                    assert_tiles(sorted(set(filled)) if weight.shard.by_group else ranges, extent)


def test_a_rank_has_the_kv_heads_of_its_queries_and_they_are_replicated_only_if_too_few(plans):
    for (target, *_), plan in plans:
        cut = weights_of(target, (0, 1))["blk.0.q"].shard
        group, kv_heads = cut.axis.group, cut.axis.units // cut.axis.group
        for shard in plan.shards:
            width = sum(other.layers == shard.layers for other in plan.shards)
            for layer in range(*shard.layers):
                queries, keys = (
                    range(*(row // cut.size for row in shard.slices[f"blk.{layer}.{name}"].rows)) for name in "qk"
                )
                assert {query // group for query in queries} == set(keys)
                assert shard.slices[f"blk.{layer}.out"].columns == shard.slices[f"blk.{layer}.q"].rows
                assert len(queries) == group * len(keys) or (len(keys) == 1 and kv_heads < width)


def test_no_device_is_over_its_memory(plans):
    for (target, draft, budgets, options), plan in plans:
        processes = [(target, shard) for shard in plan.shards] + [(draft, part) for part in parts_of(plan)]
        totals = [0] * len(plan.devices)
        for model, process in processes:
            counted = (*recount(model, process, plan), runtime_of(plan, process))
            assert (process.weight_bytes, process.cache_bytes, process.scratch_bytes, process.runtime_bytes) == counted
            assert process.total_bytes == sum(counted)
            totals[process.device] += sum(counted)
        for device, total in zip(plan.devices, totals, strict=True):
            assert device.total_bytes == total <= memory_of(budgets, options)[device.name]


def test_the_drafter_is_on_the_freest_device_and_split_only_if_asked_or_too_large(plans):
    away_from_first, split = 0, set()
    for (target, draft, budgets, options), plan in plans:
        if draft is None:
            assert plan.draft is None
            continue
        weights, parts = weights_of(draft, (0, len(draft.layers))), plan.draft.parts
        whole = [(name, (0, each.rows), (0, each.columns)) for name, each in weights.items()]
        assert sorted(
            (name, each.rows, each.columns) for part in parts for name, each in part.slices.items()
        ) == sorted(whole)
        assert_tiles([part.layers for part in parts], len(draft.layers))
        host, *others = plan.draft.devices
        assert [host, *others] == [plan.devices[part.device].name for part in parts] and host not in others
        if others:
            split.add(options.split_mode_draft)
        if others and options.split_mode_draft == "auto" and (layout := fixing_the_layout(options, plan)):
            with pytest.raises(PlanRefused, match="is short by"):
                make_plan(target, draft, budgets, replace(layout, split_mode_draft="none", ctx_size=plan.ctx_size))
        free = memory_of(budgets, options)
        for shard in plan.shards:
            free[plan.devices[shard.device].name] -= shard.total_bytes
        if options.draft_inline:
            assert parts[0].device == plan.shards[plan.leader].device
        elif options.device_draft:
            assert host == options.device_draft
        elif not others and options.split_mode_draft != "layer":
            assert free[host] == max(free.values())
            away_from_first += host != budgets[0].name
    assert away_from_first > 20 and "layer" in split


def test_the_flags_are_obeyed(plans):
    for (target, _, budgets, options), plan in plans:
        shares = options.tensor_split or [1] * len(budgets)
        allowed = [budget.name for budget, share in zip(budgets, shares, strict=True) if share]
        used = [name for tier in plan.tiers for name in tier.devices]
        widths = {len(tier.devices) for tier in plan.tiers}
        if options.split_mode == "none":
            assert len(used) == 1 and used[0] in allowed
        elif options.tensor_parallel_size:
            assert widths == {options.tensor_parallel_size} and len(allowed) - max(widths) < len(used)
        else:
            assert used == allowed
            assert widths == {"tensor": {len(used)}, "layer": {1}, "auto": widths}[options.split_mode]
        assert plan.ctx_size % 16 == 0 and plan.ctx_size <= plan.largest_ctx_size
        assert options.ctx_size is None or 0 <= plan.ctx_size - options.ctx_size < 16
        assert plan.max_model_len == (options.max_model_len or min(plan.ctx_size, target.max_positions))


def test_the_largest_context_fits_and_a_page_more_does_not(plans):
    for (*models_and_offers, options), plan in plans[::3]:
        if not (same_layout := fixing_the_layout(options, plan)):
            continue
        if plan.draft and options.split_mode_draft == "auto":
            same_layout = replace(same_layout, split_mode_draft="layer" if plan.draft.parts[1:] else "none")
        largest = make_plan(*models_and_offers, replace(same_layout, ctx_size=plan.largest_ctx_size))
        assert largest.ctx_size == plan.largest_ctx_size
        assert all(device.total_bytes <= device.usable_bytes for device in largest.devices)
        with pytest.raises(PlanRefused, match="is short by"):
            make_plan(*models_and_offers, replace(same_layout, ctx_size=plan.largest_ctx_size + 16))


def test_a_plan_survives_json(plans):
    for _, plan in plans:
        assert msgspec.json.decode(msgspec.json.encode(plan), type=Plan) == plan


def follow(advice, target, draft, budgets, options):
    """Do as a user would who read this line."""
    typed, _, dropped = advice.replace(", and ", " ").partition("drop ")
    changes = {}
    for flag, value in re.findall(r"(-\S+) ?([^- ]\S*)?", typed):
        if flag == "--device":
            budgets = [budget for budget in budgets if budget.name in value.split(",")]
            continue
        field, parse = {
            "-c": ("ctx_size", int),
            "--max-model-len": ("max_model_len", int),
            "-sm": ("split_mode", str),
            "--draft-inline": ("draft_inline", lambda _: True),
            "--device-memory": ("device_memory", lambda text: [int(each[:-3]) * MIB for each in text.split(",")]),
        }[flag]
        changes[field] = parse(value)
    for flag in dropped.split():
        if flag == "-md":
            draft = None
            continue
        field = {"-ts": "tensor_split", "-tp": "tensor_parallel_size", "-sm": "split_mode"}.get(flag)
        field = field or flag[2:].replace("-", "_")
        changes[field] = getattr(PlanOptions, field)
    return make_plan(target, draft, budgets, replace(options, **changes))


def test_a_refusal_names_what_is_missing_and_its_advice_works():
    advised = set()
    for case, message in outcomes()[1]:
        assert re.search(r"\n  (cuda|cpu):\d is short by [1-9]", message)
        for advice in message.partition("makes it fit:\n")[2].splitlines():
            plan = follow(advice.strip(), *case)
            assert all(device.total_bytes <= device.usable_bytes for device in plan.devices)
            advised.update(advice.split())
    assert {"-c", "-sm", "-ts", "-md", "--device", "--device-memory", "--draft-inline"} <= advised
