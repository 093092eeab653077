"""The official clients hold a conversation with tools on each chat route. The test plays the model, in real markup."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from support.models import chat_templates
from support.models.chat_templates import FAMILIES, ONE_PER_PARSER
from support.servers.api import events, serving
from tandem.cluster.api.protocols import streaming
from tandem.workers.protocol.messages import Request

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Forecasts.", "input_schema": PARAMETERS}]
QUESTION = {"role": "user", "content": "Rain?"}
CALLS = [("weather", {"city": 'Zürich "ZH"', "days": 2}), ("weather", {"city": "007"})]
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Actor:
    def __init__(self, script, name):
        self._script, self._template, self._name = script, chat_templates.template(name), name
        self.reasoning = "I should look. ☃" if FAMILIES[name].reasons else ""
        self.remark = "" if name in ("llama3.1", "gemma4") else "One moment."
        self.calls = CALLS[: 1 + FAMILIES[name].parallel]

    def answers(self, ask, *turn, limit=None, cached=0):
        """Return the result of `ask` when the model writes this turn, three tokens in each step."""
        self.tokens = chat_templates.reply_tokens(self._name, CHAT_TOOLS, *turn)[:limit]
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(ask)
            self.request = None
            while not isinstance(self.request, Request):  # An earlier request may still be cancelled.
                while not self._script.link.ready(0.01):
                    assert not answer.done(), answer.result()
                self.request = self._script.hear()
            for start in range(0, len(self.tokens), 3):
                finish = None if start + 3 < len(self.tokens) else "length" if limit else "stop"
                self._script.say(self.request, self.tokens[start : start + 3], finish=finish, cached=cached)
            return answer.result()

    def calls_tools(self, ask, **options):
        return self.answers(ask, self.reasoning, self.remark, self.calls, **options)

    def check_prompt_after_results(self):
        """Whichever route carried the conversation, the template gets the same."""
        made = [{"id": i, "function": {"name": f, "arguments": given}} for i, (f, given) in enumerate(self.calls)]
        messages = [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {"role": "assistant", "content": self.remark, "reasoning_content": self.reasoning, "tool_calls": made},
            *({"role": "tool", "tool_call_id": i, "content": f"{i} mm"} for i in range(len(made))),
        ]
        expected = self._template.render(messages, tools=CHAT_TOOLS, enable_thinking=True)
        assert self.request.prompt == self._template.tokenizer.encode(expected, add_special=False)


@pytest.fixture
def actor(request, api, script, monkeypatch):
    name = getattr(request, "param", "qwen3")
    api.change_model(monkeypatch, template=chat_templates.template(name))
    api.change_model(monkeypatch, tokenizer=chat_templates.template(name).tokenizer)
    return Actor(script, name)


@pytest.fixture(scope="module")
def claude(api):
    with api.anthropic() as client:
        yield client


def each_way(test):
    for_each_family = pytest.mark.parametrize("actor", ONE_PER_PARSER, indirect=True)
    return for_each_family(pytest.mark.parametrize("streamed", [False, True])(test))


@each_way
def test_a_conversation_with_tools_on_the_chat_route(api, actor, streamed):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, QUESTION]

    def ask():
        fields = dict(model="any", messages=messages, tools=CHAT_TOOLS, reasoning_effort="low")
        if not streamed:
            return api.client.chat.completions.create(**fields)
        with api.client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
            return stream.get_final_completion()

    answer = actor.calls_tools(ask)
    message = answer.choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == (actor.reasoning, actor.remark or None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == actor.calls
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("tool_calls", len(actor.tokens))
    assert bool(answer.usage.completion_tokens_details.reasoning_tokens) == bool(actor.reasoning)

    results = [{"role": "tool", "tool_call_id": c.id, "content": f"{i} mm"} for i, c in enumerate(message.tool_calls)]
    messages += [message.to_dict(), *reversed(results)]
    (choice,) = actor.answers(ask, "", "Yes.").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Yes.", None, "stop")
    actor.check_prompt_after_results()


@each_way
def test_a_conversation_with_tools_on_the_responses_route(api, actor, streamed):
    items, heard = [QUESTION], []

    def ask():
        fields = dict(instructions="Be brief.", input=items, tools=RESPONSES_TOOLS, reasoning={"effort": "low"})
        if not streamed:
            return api.client.responses.create(model="any", **fields)
        with api.client.responses.stream(model="any", **fields) as stream:
            heard[:] = stream
            return stream.get_final_response()

    def of_type(kind):
        return [item for item in answer.output if item.type == kind]

    answer = actor.calls_tools(ask, cached=5)
    calls = of_type("function_call")
    assert "".join(item.content[0].text for item in of_type("reasoning")) == actor.reasoning
    assert [(call.name, json.loads(call.arguments)) for call in calls] == actor.calls
    assert (answer.output_text, answer.status, answer.usage.input_tokens_details.cached_tokens) == (
        actor.remark,
        "completed",
        5,
    )
    if streamed:
        assert [event.sequence_number for event in heard] == list(range(len(heard)))
        deltas = "".join(event.delta for event in heard if event.type.endswith(".delta"))
        assert deltas == actor.reasoning + actor.remark + "".join(call.arguments for call in calls)

    items += [item.to_dict() for item in answer.output]
    items += [{"type": "function_call_output", "call_id": c.call_id, "output": f"{i} mm"} for i, c in enumerate(calls)]
    assert actor.answers(ask, "", "Yes.").output_text == "Yes."
    actor.check_prompt_after_results()


@each_way
def test_a_conversation_with_tools_on_the_messages_route(claude, actor, streamed):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    fields = dict(model="any", system=system, messages=[QUESTION], tools=MESSAGES_TOOLS, thinking=THINKING)

    def ask():
        if not streamed:
            return claude.messages.create(max_tokens=2000, **fields)
        with claude.messages.stream(max_tokens=2000, **fields) as stream:
            return stream.get_final_message()

    def of_type(kind):
        return [block for block in answer.content if block.type == kind]

    answer = actor.calls_tools(ask, cached=5)
    calls, usage = of_type("tool_use"), answer.usage
    assert "".join(block.thinking for block in of_type("thinking") if block.signature) == actor.reasoning
    assert "".join(block.text for block in of_type("text")) == actor.remark
    assert ([(call.name, call.input) for call in calls], answer.stop_reason) == (actor.calls, "tool_use")
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (5, len(actor.tokens))
    assert claude.messages.count_tokens(**fields).input_tokens == usage.input_tokens + 5 == len(actor.request.prompt)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": f"{i} mm"} for i, call in enumerate(calls)]
    fields["messages"] += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    answer = actor.answers(ask, "", "Yes.")
    assert (answer.content[-1].text, answer.stop_reason) == ("Yes.", "end_turn")
    actor.check_prompt_after_results()


def test_answers_and_events_fit_the_clients_own_models(api, actor):
    """The clients accept missing fields silently; programs that read them do not."""

    for path, fields, whole, event in [
        (
            "chat/completions",
            {"tools": CHAT_TOOLS},
            openai.types.chat.ChatCompletion,
            openai.types.chat.ChatCompletionChunk,
        ),
        (
            "responses",
            {"input": "?", "tools": RESPONSES_TOOLS},
            openai.types.responses.Response,
            openai.types.responses.ResponseStreamEvent,
        ),
        (
            "messages",
            {"tools": MESSAGES_TOOLS, "thinking": THINKING},
            anthropic.types.Message,
            anthropic.types.RawMessageStreamEvent,
        ),
    ]:
        for stream, model in [(False, whole), (True, event)]:
            body = {"messages": [QUESTION], "stream": stream} | fields
            response = actor.calls_tools(lambda path=path, body=body: api.http.post(f"/v1/{path}", json=body))
            assert list(map(TypeAdapter(model).validate_python, events(response.text) if stream else [response.json()]))


def test_a_screenshot_from_a_tool_does_not_end_an_agents_conversation(api, claude, actor):
    said, image = {"type": "text", "text": "Taken."}, {"type": "image"}
    in_chat = [QUESTION, {"role": "tool", "tool_call_id": "a", "content": [said, image]}]
    in_responses = [QUESTION, {"type": "function_call_output", "call_id": "a", "output": [said, image]}]
    in_messages = [QUESTION, {"role": "user", "content": [{"type": "tool_result", "content": [said, image]}]}]
    for ask in (
        lambda: api.client.chat.completions.create(model="any", messages=in_chat),
        lambda: api.client.responses.create(model="any", input=in_responses),
        lambda: claude.messages.create(model="any", messages=in_messages, max_tokens=99),
    ):
        actor.answers(ask, "", "Yes.")
        assert "Taken.\n[Content of type image is left out" in api.service.model.tokenizer.decode(actor.request.prompt)


def test_a_truncated_call_is_reported_as_such(api, claude, actor):
    response = actor.calls_tools(
        lambda: api.client.responses.create(model="any", input="?", tools=RESPONSES_TOOLS, max_output_tokens=99),
        limit=-12,
    )
    assert (response.incomplete_details.reason, actor.request.max_tokens) == ("max_output_tokens", 99)
    assert [item.status for item in response.output] == ["completed"] * 3 + ["incomplete"]
    fields = dict(model="any", max_tokens=99, messages=[QUESTION], tools=MESSAGES_TOOLS, thinking=THINKING)
    message = actor.calls_tools(lambda: claude.messages.create(**fields), limit=-12)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


def test_a_namespace_is_returned_separately_from_the_name(api, actor):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": RESPONSES_TOOLS[:1]}]
    ask = api.client.responses.create
    (call,) = actor.answers(lambda: ask(model="any", input="?", tools=tools), "", "", [("sky.weather", {})]).output
    assert (call.namespace, call.name) == ("sky", "weather")


@pytest.mark.parametrize("actor", ["qwen2.5"], indirect=True)
def test_a_reply_is_continued_and_messages_names_its_stop_sequence(api, claude, actor):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    fields = dict(model="any", max_tokens=99, messages=messages, stop_sequences=["!", "."])
    answer = actor.answers(lambda: claude.messages.create(**fields), "", " wet. Very")
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" wet", "stop_sequence", ".")
    assert api.service.model.tokenizer.decode(actor.request.prompt).endswith("assistant\nIt is")
    prompt, more = actor.request.prompt, {"continue_final_message": True, "add_generation_prompt": False}
    actor.answers(lambda: api.client.chat.completions.create(model="any", messages=messages, extra_body=more), "", ".")
    assert actor.request.prompt == prompt


@pytest.mark.parametrize("actor", ["qwen3.5"], indirect=True)
def test_the_ways_to_turn_reasoning_and_tools_off(api, claude, actor):
    chat = api.client.chat.completions.create
    for ask in [
        lambda: chat(model="any", messages=[QUESTION], reasoning_effort="none", tools=CHAT_TOOLS, tool_choice="none"),
        lambda: chat(model="any", messages=[QUESTION], extra_body={"chat_template_kwargs": {"enable_thinking": False}}),
        lambda: claude.messages.create(model="any", messages=[QUESTION], max_tokens=99),
    ]:
        actor.answers(ask, "", "No.")
        assert api.service.model.tokenizer.decode(actor.request.prompt, keep_special=True) == (
            "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )


@pytest.mark.parametrize(
    ("path", "alive", "failed"),
    [("messages", "ping", "error"), ("responses", "response.in_progress", "response.failed")],
)
def test_a_waiting_stream_is_kept_alive_and_a_failure_ends_it(api, script, monkeypatch, path, alive, failed):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    with api.http.stream("POST", f"/v1/{path}", json={"messages": [QUESTION], "input": "?", "stream": True}) as stream:
        names = (line.removeprefix("event: ") for line in stream.iter_lines() if line.startswith("event: "))
        assert [next(names) for _ in range(4)][1:] == [alive] * 3
        script.say(script.hear(), [], finish="error", error="broken")
        assert list(names)[-1] == failed


def test_anthropics_errors_have_anthropics_format(api, claude):
    def refusal(client, content="?", **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(model="any", max_tokens=9, messages=[{"role": "user", "content": content}], **fields)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, *caught.value.body["error"].values()

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    assert refusal(claude, [image])[:2] == (400, "invalid_request_error")
    assert "tools[0].name" in refusal(claude, tools=[{"name": "a b", "input_schema": {}}])[2]
    assert refusal(claude, "1" * 40_000)[2].startswith("prompt is too long: 400")
    with serving(api.service.engine.plan, api_key="key") as guarded:
        assert refusal(guarded.anthropic("another"))[:2] == (401, "authentication_error")
        assert refusal(guarded.anthropic("key"))[:2] == (503, "api_error")  # It has no engine.


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"include": ["message.output_text.logprobs"]},
        {"moderation": {"model": "any", "policy": {"input": {"mode": "block"}}}},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"tools": [{"type": "mcp", "server_label": "files"}]},
    ],
)
def test_responses_refuses_what_needs_stored_state_or_other_kinds_of_tool(api, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        api.client.responses.create(**{"model": "any", "input": "?"} | fields)
    assert (caught.value.code, caught.value.param.removesuffix("[0]")) == ("unsupported_parameter", *fields)
