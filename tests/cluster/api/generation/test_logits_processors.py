"""The reasoning budget, the sampler chain and `min_tokens`, through the API on real engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from support.engines.engine import complete, start_engine
from support.engines.late_results import start_asynchronous_engine
from support.models import chat_templates
from support.models.tiny import tiny_model
from support.servers.api import serving
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.workers.engine.reasoning_budget import BudgetTracker
from tandem.workers.protocol.messages import ReasoningBudget

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "ba"}]
# Its tags are spelled out in the tiny model's own tokens.
THINKS = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>\n"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
MESSAGE = " Time is up."
CASES = [
    *(dict(thinking_token_budget=budget, reasoning_budget_message=MESSAGE) for budget in (0, 1, 2, 7)),
    dict(thinking_token_budget=5, response_format=SCHEMA, ignore_eos=False),
    dict(thinking_token_budget=6, dry_multiplier=2, dry_allowed_length=1, repeat_penalty=1.2, top_k=3),
    dict(xtc_probability=0.5, xtc_threshold=0.01, typical_p=0.8, top_k=20, temperature=0.7),
    dict(min_tokens=11, stop_token_ids=list(range(3, 400))),
]


def with_thinking(api, monkeypatch, **changes):
    api.change_model(monkeypatch, template=ChatTemplate(THINKS, api.service.model.tokenizer), **changes)


def chat(api, **fields):
    body = dict(messages=HELLO, max_tokens=40, seed=1, return_token_ids=True, ignore_eos=True) | fields
    answer = api.http.post(CHAT, json=body)
    assert answer.is_success, answer.text
    return answer.json()["choices"][0]


def asked(api, script, path=CHAT, **body):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(api.http.post, path, json=body)
        script.say(request := script.hear(), [5], finish="length")
    assert answer.result().is_success
    return request


def test_the_budget_closes_the_thought_and_the_answer_follows(live, oracle, monkeypatch):
    with_thinking(live, monkeypatch)
    free = chat(live, temperature=0)
    assert not free["message"]["content"]
    cut = chat(live, temperature=0, reasoning_budget_tokens=6, reasoning_budget_message=f"{MESSAGE}</think>\n")
    thought = free["token_ids"][:6] + oracle.encode(f"{MESSAGE}</think>").ids
    assert cut["token_ids"][: len(thought)] == thought
    assert cut["message"]["reasoning_content"].endswith(MESSAGE) and cut["message"]["content"]
    # The answer is the model's own continuation of the closed thought.
    body = dict(prompt=oracle.encode("ba<think>").ids + thought, temperature=0, return_token_ids=True, ignore_eos=True)
    rest = live.http.post(COMPLETIONS, json=body | {"max_tokens": 40 - len(thought)}).json()["choices"][0]
    assert cut["token_ids"][len(thought) :] == rest["token_ids"]


def test_every_api_takes_a_budget_and_the_server_has_a_default(live, monkeypatch):
    with_thinking(
        live, monkeypatch, defaults={"reasoning_budget": 0, "reasoning_budget_message": "No.", "temperature": 0}
    )
    assert chat(live, reasoning_budget_tokens=-1)["message"]["reasoning_content"] == "No."
    expected = chat(live, thinking_budget_tokens=4)["message"]["reasoning_content"]
    assert len(expected) > 3 and expected.endswith("No.")
    assert chat(live, reasoning={"max_tokens": 4})["message"]["reasoning_content"] == expected
    with live.anthropic() as claude:
        thinking = {"type": "enabled", "budget_tokens": 4}
        thought, answer = claude.messages.create(model="m", messages=HELLO, max_tokens=30, thinking=thinking).content
    assert (thought.thinking, answer.type) == (expected, "text")
    fields = dict(model="m", input="ba", max_output_tokens=30, extra_body={"thinking_token_budget": 4})
    thought, answer = live.client.responses.create(**fields).output
    assert (thought.content[0].text, answer.type) == (expected, "message")


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param(dict(devices=2), marks=pytest.mark.slow),
        pytest.param(dict(devices=2, split_mode="layer"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_drafts_and_asynchronous_scheduling_change_no_token(live, model, monkeypatch, layout):
    with_thinking(live, monkeypatch)
    drafted = [chat(live, **case) for case in CASES]
    assert all(any(each["drafted"]) for each in drafted)
    assert json.loads(drafted[4]["message"]["content"]) in ("yes", "no")
    with start_asynchronous_engine(model.gguf, **layout) as engine, serving(engine.plan, engine.channel) as other:
        with_thinking(other, monkeypatch)
        assert [chat(other, **case)["token_ids"] for case in CASES] == [each["token_ids"] for each in drafted]


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [1, 2])
def test_on_a_gpu_drafts_and_asynchronous_scheduling_change_no_token(api, script, monkeypatch, devices):
    with_thinking(api, monkeypatch)
    requests = [asked(api, script, messages=HELLO, max_tokens=40, seed=1, **case) for case in CASES]
    model, answers = tiny_model("qwen3").gguf, []
    for draft in (None, model):
        with start_engine(model, draft, kind="cuda", devices=devices) as engine:
            engine.channel.send(api.service.model.grammar_vocab())
            answers.append([complete(engine, [each])[0].tokens for each in requests])
    assert answers[0] == answers[1]
    closing = requests[0].reasoning_budget.closing
    assert answers[0][0][: len(closing)] == closing


@pytest.mark.slow
def test_a_resumed_request_continues_from_any_token(api, script, model, monkeypatch):
    with_thinking(api, monkeypatch)
    with start_engine(model.gguf) as engine:
        engine.channel.send(api.service.model.grammar_vocab())
        for case in CASES[3:]:
            request = asked(api, script, messages=HELLO, max_tokens=24, seed=1, **case)
            tokens = complete(engine, [request])[0].tokens
            for done in range(1, len(tokens), 2):
                assert complete(engine, [replace(request, output_tokens=tokens[:done])])[0].tokens == tokens[done:]


def test_min_tokens_holds_back_stop_tokens_and_stop_strings(live):
    def choice(**fields):
        body = dict(prompt="ba", temperature=0, max_tokens=30, return_token_ids=True) | fields
        return live.http.post(COMPLETIONS, json=body).json()["choices"][0]

    free = choice()
    first = free["token_ids"][0]
    assert choice(stop_token_ids=[first], ignore_eos=True) | {"index": 0} == free | dict(
        text="", token_ids=[first], finish_reason="stop"
    )
    held = choice(stop_token_ids=list(range(100, 512)), min_tokens=9, logit_bias={"200": 100})
    assert (held["token_ids"][9:], held["finish_reason"]) == ([200], "stop")
    letter = live.service.model.tokenizer.encode("a", add_special=False)[0]
    assert choice(stop="aa", logit_bias={letter: 100}, min_tokens=5)["text"] == "aaaa"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (dict(min_tokens=5, max_tokens=4), "min_tokens"),
        (dict(min_tokens=5, response_format=SCHEMA), "min_tokens"),
        (dict(stop_token_ids=[512]), "stop_token_ids"),
        (dict(thinking_token_budget=-2), "thinking_token_budget"),
        (dict(dry_sequence_breakers=["a"] * 65), "dry_sequence_breakers"),
    ],
)
def test_bad_values_are_named(api, fields, param):
    answer = api.http.post(CHAT, json={"messages": HELLO} | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4", "deepseek4"])
def test_the_budget_follows_each_familys_own_reply(api, script, monkeypatch, family):
    template = chat_templates.template(family)
    api.change_model(monkeypatch, template=template, tokenizer=template.tokenizer)
    body = dict(messages=[{"role": "user", "content": "?"}], enable_thinking=True, thinking_token_budget=1000)
    budget, pieces = asked(api, script, **body).reasoning_budget, api.service.model.grammar_vocab().pieces
    reply = chat_templates.reply_tokens(family, None, "one two three", "four <think> five", [("f", {})])
    tracker, free = BudgetTracker(budget, pieces), []
    for token in reply:
        tracker.advance([token])
        free.append(tracker.free_tokens)
    (end,) = budget.closing
    thought = free[: reply.index(end)]
    assert thought == list(range(thought[0], thought[0] - len(thought), -1)) and thought[0] in (999, 1000)
    assert free[-5:] == [float("inf")] * 5


@pytest.mark.parametrize(
    ("pieces", "forces"),
    [
        ([b"\n", b"<thi", b"nk>", b"a"], False),
        ([b"\n", b"<thi", b"nk>", b"a", b"b"], True),
        ([b"<think>", b"a", b"\xe2\x80"], False),
        ([b"<think>", b"a", b"\xe2\x80", b"\x94"], True),
        ([b"<think>", b"a", b"</th"], False),
        ([b"<think>", b"a", b"</th", b"e"], True),
        ([b"<think>", b"a", b"</think>"], False),
        ([b"<think>", b"a", b"</think>", b"\n", b"<think>"], True),
        ([b"<think>", b"<call>", b"a", b"b"], False),
        ([b"So", b"<think>", b"a", b"b"], False),
    ],
)
def test_only_a_thought_is_cut_and_never_inside_a_character(pieces, forces):
    budget = ReasoningBudget(tokens=2, closing=[9], start_tag=b"<think>", end_tag=b"</think>", call_tag=b"<call>")
    tracker, logits = BudgetTracker(budget, pieces), torch.zeros(1, 10)
    tracker.advance(list(range(len(pieces))))
    tracker.apply_mask(logits, [])
    assert logits.isfinite().sum() == (1 if forces else 10)


def test_the_budget_closes_the_analysis_of_gpt_oss(api, script, monkeypatch):
    template = chat_templates.template("gpt-oss")
    api.change_model(monkeypatch, template=template, tokenizer=template.tokenizer)
    budget = asked(
        api, script, messages=HELLO, thinking_token_budget=1, reasoning_budget_message="So."
    ).reasoning_budget
    tracker = BudgetTracker(budget, api.service.model.grammar_vocab().pieces)
    tokens = template.tokenizer.encode("<|channel|>analysis<|message|>a", add_special=False)
    tracker.advance(tokens)
    logits = torch.zeros(len(budget.closing) + 1, template.tokenizer.size)
    tracker.apply_mask(logits, budget.closing)
    assert (
        template.tokenizer.decode(logits[:-1].argmax(1).tolist(), keep_special=True) == "So.<|end|><|start|>assistant"
    )
    assert not logits[-1].any()


@pytest.mark.parametrize(
    ("reply", "finish", "content"),
    [
        ("Hm.\n</think>\n\nYes.", "length", "<think>\nHm.\n</think>\n\nYes."),
        ("Hm.", "length", "<think>\nHm."),
        ("Hm.\n</think><|im_end|>", "stop", "<think>\nHm.\n</think>"),
    ],
)
def test_a_reasoning_format_of_none_leaves_the_thought_in_the_content(api, script, monkeypatch, reply, finish, content):
    with_thinking(api, monkeypatch, defaults={"reasoning_format": "none"})
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(chat, api)
        script.say(script.hear(), api.service.model.tokenizer.encode(reply, add_special=False), finish=finish)
    assert answer.result()["message"] == {"role": "assistant", "content": content}
