"""Tests schemas, forced calls and biases on the real engine. Its model is random, so only the grammar can make JSON."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from msgspec.structs import replace

from support.engines.engine import complete, request, start_engine
from support.models import chat_templates
from support.servers.api import serving
from tandem.cluster.text.chat.output_spec import ReasoningMarkers
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.grammar.builder import GrammarBuilder
from tandem.cluster.text.grammar.json_schema import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH
from tandem.workers.protocol.messages import GrammarVocab

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates /v1/completions.


class Pet(pydantic.BaseModel, extra="forbid"):
    """This object is short, because nearly every character takes a step."""

    a: Literal["cat", "dog"] | None
    b: list[pydantic.constr(max_length=3)] = pydantic.Field(min_length=1, max_length=1)


class Vote(pydantic.BaseModel):
    yes: bool


SCHEMA = Pet.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
ASK = dict(model="tiny", messages=[{"role": "user", "content": "ba"}], max_tokens=300)
TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Vote)]


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}


def test_a_hundred_sampled_and_drafted_answers_all_validate(live):
    answers = [live.client.chat.completions.create(response_format=FORMAT, seed=s, n=10, **ASK) for s in range(10)]
    choices = [choice for answer in answers for choice in answer.choices]
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert [choice.finish_reason for choice in choices] == ["stop"] * 100
    assert len({choice.message.content for choice in choices}) > 90
    assert sum(answer.timings["draft_n_accepted"] for answer in answers) > 0


def test_a_drafter_and_a_concurrent_request_do_not_change_structured_output(live, model):
    """The other engine has no drafter, so it runs a step ahead where it may, and two ranks, which must agree."""

    def answers(api):
        fields = dict(model="tiny", prompt="ba", extra_body={"return_token_ids": True}, seed=1, n=2)
        with api.client.completions.create(stream=True, max_tokens=30, **fields) as neighbour:
            fields["extra_body"] |= {"response_format": FORMAT}
            drawn = [api.client.completions.create(temperature=t, max_tokens=300, **fields) for t in (0, 1)]
            beside = [chunk.choices[0] for chunk in neighbour]
        free = [token for choice in beside if choice.index == 0 for token in choice.token_ids]
        return free, [choice.token_ids for answer in drawn for choice in answer.choices]

    with start_engine(model.gguf, devices=2) as engine, serving(engine.plan, engine.channel) as undrafted:
        assert answers(undrafted) == answers(live)


def test_the_clients_parse_their_own_models(live):
    chat = live.client.chat.completions.parse(response_format=Pet, seed=1, **ASK)
    assert isinstance(chat.choices[0].message.parsed, Pet)
    response = live.client.responses.parse(model="tiny", input="ba", text_format=Pet, extra_body={"seed": 2})
    assert isinstance(response.output_parsed, Pet)
    with live.anthropic() as claude:
        assert isinstance(claude.messages.parse(output_format=Vote, **ASK).parsed_output, Vote)


def test_json_object_is_any_object(live, oracle):
    end_tags = {oracle.token_to_id(text): 12 for text in '"}]'}
    answer = live.client.chat.completions.create(
        response_format={"type": "json_object"}, logit_bias=end_tags, seed=1, n=4, **ASK
    )
    assert [type(json.loads(choice.message.content)) for choice in answer.choices] == [dict] * 4


@pytest.mark.parametrize("family", [None, "qwen3.5"])
def test_a_forced_call_is_made_on_every_route(live, family, monkeypatch):
    if family:  # Their markers are spelled out, in the tiny model's own tokens.
        live.change_model(
            monkeypatch, template=ChatTemplate(chat_templates.source(family), live.service.model.tokenizer)
        )
    monkeypatch.setattr(live.service.model.template, "render", shortened(live.service.model.template.render))
    schema, more = Vote.model_json_schema(), {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}

    choice = {"type": "function", "function": {"name": "Vote"}}
    (answer,) = live.client.chat.completions.parse(tools=TOOLS, tool_choice=choice, extra_body=more, **ASK).choices
    assert ([type(call.function.parsed_arguments) for call in answer.message.tool_calls]) == [Vote]
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)

    tools = [{"type": "function", "name": "vote", "parameters": schema}]
    fields = dict(model="tiny", input="ba", tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = live.client.responses.create(extra_body=more, **fields).output
    Vote.model_validate_json(call.arguments, strict=True)

    fields = dict(tools=[{"name": "vote", "input_schema": schema}], tool_choice={"type": "tool", "name": "vote"})
    with live.anthropic() as claude, claude.messages.stream(extra_body=more, **fields, **ASK) as stream:
        (block,) = stream.get_final_message().content
    Vote.model_validate(block.input, strict=True)


def shortened(render):
    """Truncate prompts, since the tool declarations would not fit the context. The chat format's probes stay whole."""
    return lambda messages, **more: render(messages, **more)[-40 if messages[-1]["content"] == "ba" else 0 :]


def test_the_schema_applies_after_the_reasoning(live, monkeypatch):
    """The prompt's last word stands for `<think>`, and a letter for `</think>`, which the random model soon writes."""
    monkeypatch.setattr(live.service.model.chat_format, "reasoning", ReasoningMarkers("assistant", "o"))
    answer = live.client.chat.completions.create(response_format=FORMAT, seed=1, n=4, **ASK)
    for choice in answer.choices:
        Pet.model_validate_json(choice.message.content)
    assert any(getattr(choice.message, "reasoning_content", "") for choice in answer.choices)


def test_a_bias_moves_the_draw_but_not_the_log_probabilities(live):
    def greedy(**fields):
        more = dict(max_tokens=6, temperature=0, logprobs=2, extra_body={"return_token_ids": True})
        (choice,) = live.client.completions.create(model="tiny", prompt="ba", **more, **fields).choices
        return choice.token_ids, choice.logprobs

    tokens, scores = greedy()
    best, second = sorted(scores.top_logprobs[0].values(), reverse=True)
    lowered, lowered_scores = greedy(logit_bias={tokens[0]: second - best - 0.01})
    assert lowered[0] != tokens[0] == greedy(logit_bias={tokens[0]: second - best + 0.01})[0][0]
    assert lowered_scores.token_logprobs[0] == pytest.approx(second, abs=1e-4)
    assert greedy(logit_bias={77: 100})[0] == [77] * 6


def test_the_engine_survives_what_the_front_end_should_have_refused(model):
    plain = request([5, 6], 4, stop_tokens=[1])
    with start_engine(model.gguf) as engine:
        early = complete(engine, [replace(plain, grammar='start: "a"'), replace(plain, logit_bias={512: 1.0})])
        engine.channel.send(GrammarVocab([b"", b"", b"a"], [1]))
        bad, good = complete(
            engine, [replace(plain, grammar=each) for each in ("start: (", GrammarBuilder().grammar('"aa"'))]
        )
    assert [each.finish for each in (*early, bad)] == ["error"] * 3
    assert good.tokens == [2, 2, 1]


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}]} for i in range(2000)}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use `anyOf`"),
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "nothing satisfies it"),
        (CHAIN, "too intricate"),
        (nested(MAX_SCHEMA_DEPTH + 1), "nests more than 64"),
        ({"description": "a" * MAX_SCHEMA_BYTES}, "larger than 128 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_schema_is_refused_without_an_engine(api, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        api.client.chat.completions.create(response_format=under(schema), **ASK)
    assert caught.value.param.startswith("response_format")
