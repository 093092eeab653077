"""RoPE flags give what transformers gives with the same parameters in config.json."""

import json
import shlex

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM

from support.draft_models.drafters import tiny_assistant, tiny_drafter, with_mtp
from support.engines.engine import complete, request
from support.engines.loading import load_rank
from support.models.tiny import tiny_model
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.models import Models
from tandem.kernels.batch import Batch
from tandem.placement.schema.devices import DeviceBudget
from tandem.workers.actors.standalone import StandaloneEngine
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.device.devices import kernels_for
from tandem.workers.runner.cache_identity import cache_identity

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_FLAGS = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64"
TUNED = YARN | {"beta_fast": 8, "beta_slow": 2, "rope_theta": 500.0}


def quoted(value):
    return shlex.quote(json.dumps(value))


def models_for(path, flags):
    return Models(Config.parse(parse_command_line([str(path), "-ctk", "f32", *shlex.split(flags)]).settings))


def plan_of(models):
    return models.plan([DeviceBudget("cpu:0", 8 << 30)])


def expected_logprobs(model, parameters):
    config = AutoConfig.from_pretrained(model.hf)
    kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    config.rope_parameters = {key: each for key, each in config.rope_parameters.items() if key in kept} | parameters
    reference = AutoModelForCausalLM.from_pretrained(model.hf, config=config, dtype=torch.float32)
    with torch.no_grad():
        return reference(torch.tensor([model.cases[2].prompt])).logits[0, -1].log_softmax(0)


def logprobs(model, models):
    plan, tokens = plan_of(models), torch.tensor(model.cases[2].prompt).int()
    rank = load_rank(models.target, plan, plan.shards[0], kernels_for(torch.device("cpu"), 1))
    positions, spans = torch.arange(len(tokens)).int(), torch.tensor([[0, len(tokens)]]).int()
    batch = Batch(positions, 0 * positions, spans, torch.arange(16).int()[None], len(tokens), False)
    return rank.logits(rank.forward(rank.embed(tokens), batch, tokens=tokens)[-1:]).log_softmax(1)[0]


@pytest.mark.parametrize(
    ("family", "variant", "flags", "parameters"),
    [
        ("qwen3", 2, YARN_FLAGS, YARN),
        ("qwen3", 2, f"--rope-scaling {quoted(YARN)}", YARN),
        ("qwen3", 2, f"{YARN_FLAGS} --yarn-beta-fast 8 --yarn-beta-slow 2 --rope-freq-base 500", TUNED),
        ("qwen3", 2, f"{YARN_FLAGS} --yarn-attn-factor 0.5", YARN | {"attention_factor": 0.5 * 1.138629}),
        ("qwen3", 2, "--rope-freq-scale 0.5 --yarn-ext-factor -1", {"rope_type": "linear", "factor": 2.0}),
        ("qwen3", 2, "--hf-overrides.rope_theta 500", {"rope_type": "default", "rope_theta": 500.0}),
        *(
            ("qwen3", 2, f"--hf-overrides {quoted({'rope_scaling': each})}", each)
            for each in [TUNED | {"attention_factor": 0.8, "truncate": False}]
        ),
        # This replaces Llama 3's scaling.
        pytest.param("llama", 1, f"--rope-scaling {quoted(YARN)}", YARN, marks=pytest.mark.slow),
        *(
            ("qwen35", 0, f"--hf-overrides {quoted({'text_config': {'rope_parameters': each}})}", each)
            for each in [YARN | {"partial_rotary_factor": 0.25, "mrope_interleaved": True}]
        ),
    ],
)
def test_the_flags_match_transformers_for_a_gguf_and_a_folder(family, variant, flags, parameters):
    model = tiny_model(family, variant)
    expected = expected_logprobs(model, parameters)
    assert (logprobs(model, models_for(model.gguf, "-c 1024")) - expected).abs().max() > 0.02
    for path in (model.gguf, model.hf):
        assert (logprobs(model, models_for(path, f"{flags} -c 1024")) - expected).abs().max() < 2e-3


@pytest.mark.slow
def test_the_actors_apply_the_plans_settings():
    model = tiny_model("qwen3", 2)
    plan = plan_of(models_for(model.gguf, f"{YARN_FLAGS} -c 1024 -md {tiny_drafter('eagle3', model).gguf}"))
    with StandaloneEngine(plan) as engine:
        (answer,) = complete(engine, [request(model.cases[2].prompt, 8, logprobs=5)])
    assert answer.drafted
    assert answer.logprobs[0].top_logprobs == pytest.approx(expected_logprobs(model, YARN).topk(5).values, abs=2e-3)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("", 40960),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", 131072),
        ("--rope-scaling yarn --rope-scale 2", 81920),
        ("--rope-scale 2 --rope-freq-base 0", 81920),
        ("--rope-freq-base 5e6", 40960),
        (f"{YARN_FLAGS} --override-kv qwen3.context_length=int:50000", 50000),
        ("--hf-overrides.max_position_embeddings 60000", 60000),
    ],
)
def test_a_factor_raises_the_limit(flags, limit):
    assert models_for(tiny_model("qwen3", 2).gguf, flags).target.max_positions == limit


def frequencies(architecture):
    attentions = (getattr(each, "inner", each) for each in architecture.sublayers)
    return {(*each.rope.inv_freq.tolist(), each.rope.scale) for each in attentions if hasattr(each, "rope")}


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["its own block", "a block's file", "an assistant"])
def test_a_drafter_that_shares_the_targets_rope_gets_the_settings(drafter):
    model = tiny_model("gemma4") if drafter == "an assistant" else with_mtp(tiny_model("qwen35"))
    file = tiny_assistant(model).gguf if drafter == "an assistant" else model.gguf
    flags = "--spec-type draft-mtp" + f" -md {file}" * (drafter != "its own block")
    plain, scaled = models_for(model.gguf, flags), models_for(model.gguf, f"{flags} {YARN_FLAGS}")
    assert frequencies(plain.draft.architecture) == frequencies(plain.target) != frequencies(scaled.target)
    assert frequencies(scaled.draft.architecture) == frequencies(scaled.target)


def test_the_disk_cache_keeps_other_settings_apart(tmp_path):
    def identity(flags):
        plan = plan_of(models_for(tiny_model("qwen3", 2).gguf, f"-c 1024 {flags}"))
        plan = replace(plan, engine_config=replace(plan.engine_config, cache_disk=str(tmp_path)))
        return cache_identity(plan, "rank 0", plan.shards)

    assert len({identity(each) for each in ("", YARN_FLAGS, YARN_FLAGS, "--rope-scale 4")}) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rope-scaling longrope", "choose from none, linear, yarn"),
        ("--rope-scaling {rope_type:yarn}", "it is not JSON"),
        (f"--rope-scaling {quoted({'rope_type': 'dynamic', 'factor': 2})}", "--rope-scaling: rope_scaling.rope_type"),
        (f"--rope-scaling {quoted({'type': 'yarn'})}", "and a factor go together"),
        (f"--rope-scaling {quoted(YARN)} --rope-scale 2", "not both"),
        (f"--rope-scaling {quoted(YARN | {'partial_rotary_factor': 0.5})}", "not the model's own"),
        ("--hf-overrides.num_experts_per_tok 2", "num_experts_per_tok: only RoPE and context keys"),
        ("--rope-scale 2 --rope-freq-scale 0.25", "only one of them"),
        ("--rope-scale nan", "rope_scale"),
        ("--yarn-ext-factor 0.5", "a mix is not supported"),
        (
            "--override-kv tokenizer.ggml.add_bos_token=bool:false --override-kv qwen3.context_length=int:9",
            "only FAMILY",
        ),
        ("--override-kv llama.context_length=int:9", "this is a qwen3 model"),
    ],
)
def test_what_cannot_be_applied_is_refused(flags, message):
    with pytest.raises((ConfigError, CheckpointError), match=message):
        models_for(tiny_model("qwen3", 2).gguf, flags)
