"""Experts beside replicated attention, and tiers of unequal widths, give transformers' output."""

import pytest

from support.draft_models.drafters import tiny_assistant
from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import load_rank
from support.models.deepseek import tiny_deepseek
from support.models.tiny import tiny_model
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.models.registry import describe
from tandem.workers.runner.footprint import footprint
from tandem.workers.sources.opening import open_checkpoint

slow = pytest.mark.slow


def model_of(family):
    return tiny_deepseek("widened") if family == "deepseek4" else tiny_model(family)


def assert_matches_transformers(engine, model):
    completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in model.cases])
    for case, completion in zip(model.cases, completions, strict=True):
        assert completion.tokens == case.tokens
        for ours, expected in zip(completion.logprobs, case.top_logprobs, strict=True):
            assert ours.top_logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "family", ["qwen35moe", *(pytest.param(each, marks=slow) for each in ("qwen3moe", "gemma4moe", "deepseek4"))]
)
def test_replicated_attention_beside_an_uneven_share_of_experts(family):
    model = model_of(family)
    with start_engine(model.gguf, devices=2, tensor_split=(2, 1), dense_weights="replicated") as engine:
        first, second = engine.plan.shards
        assert first.cache_bytes == second.cache_bytes == plan_for(model.gguf).shards[0].cache_bytes
        for name, held in first.slices.items():
            assert held == second.slices[name] or not name.partition(".")[2].partition(".")[2].startswith("attn_")
            assert held != second.slices[name] or not name.endswith("_exps.weight")
        assert_matches_transformers(engine, model)


def test_the_plan_counts_the_snapshot_of_a_replicated_recurrent_state():
    path = tiny_model("qwen35moe").gguf
    plan = plan_for(path, devices=2, dense_weights="replicated")
    for shard in plan.shards:
        kv_cache = load_rank(describe(open_checkpoint(path)), plan, shard, ReferenceKernels()).kv_cache
        assert shard.snapshot_bytes == sum(state[0].nbytes for state in kv_cache.states) > 0


@slow
def test_a_drafter_that_reads_the_targets_cache_is_replicated_with_it():
    model = tiny_model("gemma4moe")
    case, completions = model.cases[1], []
    for layout in (dict(devices=1), dict(devices=2, dense_weights="replicated")):
        with start_engine(model.gguf, tiny_assistant(model).gguf, **layout) as engine:
            completions += complete(engine, [request(case.prompt, len(case.tokens))])
    assert completions[0] == completions[1] and completions[1].drafted and completions[1].tokens == case.tokens


@pytest.mark.parametrize("nodes", ["aab", pytest.param("abbc", marks=slow)])
def test_tiers_of_unequal_widths(nodes):
    model = tiny_model("qwen3")
    limits, budgets = (
        plan_for(model.gguf).engine_config,
        [DeviceBudget(f"cpu:{i}", GIB, node=node) for i, node in enumerate(nodes)],
    )
    needs = footprint(describe(open_checkpoint(model.gguf)), "cpu", limits)
    with StandaloneEngine(make_plan(needs, None, budgets, PlanOptions(limits, ctx_size=1024))) as engine:
        assert [len(tier.ranks) for tier in engine.plan.tiers] == [nodes.count(node) for node in dict.fromkeys(nodes)]
        assert_matches_transformers(engine, model)


def test_replication_is_refused_for_a_model_without_experts():
    with pytest.raises(PlanRefused, match="is for a mixture of experts"):
        plan_for(tiny_model("qwen3").gguf, devices=2, dense_weights="replicated")
