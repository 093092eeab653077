"""Files from llama.cpp's converter give transformers' output however they are split."""

import psutil
import pytest

from support.engines.engine import complete, plan_for, request, start_engine
from support.models.tiny import FAMILIES, tiny_model
from tandem.workers.actors.standalone import StandaloneEngine

LAYOUTS = {
    "one device": dict(devices=1),
    "tensor 2": dict(devices=2),
    "tensor 3": dict(devices=3),
    "layers": dict(devices=3, split_mode="layer"),
    "2 tiers of 2": dict(devices=4, split_mode="auto", tensor_parallel_size=2),
}


def assert_matches_transformers(engine, model):
    completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in model.cases])
    for case, completion in zip(model.cases, completions, strict=True):
        assert completion.tokens == case.tokens
        assert [each.chosen for each in completion.logprobs] == pytest.approx(case.logprobs, abs=1e-3)
        for ours, expected in zip(completion.logprobs, case.top_logprobs, strict=True):
            assert ours.top_logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gguf_matches_transformers(family, layout):
    model = tiny_model(family)
    with start_engine(model.gguf, **LAYOUTS[layout]) as engine:
        shape = [len(tier.ranks) for tier in engine.plan.tiers]
        assert shape == {"layers": [1, 1, 1], "2 tiers of 2": [2, 2]}.get(layout, [LAYOUTS[layout]["devices"]])
        assert_matches_transformers(engine, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_more_ranks_than_kv_heads_with_a_tied_head(family):
    model = tiny_model(family, variant=1)
    with start_engine(model.gguf, devices=3) as engine:
        assert_matches_transformers(engine, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_safetensors_match_transformers_in_an_uneven_split(family):
    model = tiny_model(family, variant=1)
    with start_engine(model.hf, devices=2, tensor_split=(3, 1)) as engine:
        assert_matches_transformers(engine, model)


def test_a_tied_head_split_by_layers():
    model = tiny_model("llama", variant=1)
    with start_engine(model.gguf, devices=2, split_mode="layer") as engine:
        assert_matches_transformers(engine, model)


@pytest.mark.parametrize("host", ["localhost", "::1"])
def test_a_nodes_address_may_be_a_name_or_ipv6(host):
    if ":" in host and not any(each.address == host for held in psutil.net_if_addrs().values() for each in held):
        pytest.skip("needs IPv6")
    model = tiny_model("llama")
    with StandaloneEngine(plan_for(model.gguf, devices=2), host=host) as engine:
        assert_matches_transformers(engine, model)


def test_a_split_head_draws_one_devices_tokens_from_shortlists_or_from_every_logit():
    model, penalties = tiny_model("qwen3"), dict(presence_penalty=30.0, repetition_penalty=1.2)
    rules = [penalties, dict(temperature=4.0, top_k=100, top_p=0.98, **penalties), dict(temperature=50.0)]
    windows = dict(repeat_window=5, count_window=3)
    rules += [dict(temperature=4.0, top_k=40, top_p=0.9, **windows, temperature_last=True, **penalties)]
    results = []
    for devices in (1, 2):
        with start_engine(model.gguf, devices=devices) as engine:
            results.append([complete(engine, [request(model.cases[1].prompt, 40, **rule)])[0].tokens for rule in rules])
    assert results[0] == results[1]


def test_a_token_may_repeat_once_it_has_left_the_window():
    model = tiny_model("qwen3")
    prompt, rule = model.cases[1].prompt, dict(presence_penalty=1000.0, count_window=3)
    with start_engine(model.gguf, devices=1) as engine:
        text = prompt + complete(engine, [request(prompt, 100, **rule)])[0].tokens
    assert all(text[at] not in text[at - 3 : at] for at in range(len(prompt), len(text)))
    assert len(set(text[len(prompt) :])) < 100
