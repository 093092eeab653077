"""Tests what agents send and what models write back, on each chat route, with and without streaming."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from pydantic import TypeAdapter

from support.models import chat_templates
from support.models.chat_templates import FAMILIES, ONE_PER_PARSER
from support.servers.api import events
from tandem.workers.protocol.messages import Request

ROUTES = ("chat/completions", "responses", "messages")
QUESTION = {"role": "user", "content": "Save it."}
TEXT = {"type": "string"}
PROPERTIES = {"path": TEXT, "text": TEXT, "id": {"oneOf": [TEXT, {"type": "null"}]}, "tags": {"type": "array"}}
PATCH = '*** Begin Patch\n+print("é\\n🦙")\t\x01\n*** End Patch\n'
DSML = "\uff5cDSML\uff5c"


def tools_for(route, properties=PROPERTIES, **more):
    schema = {"type": "object", "properties": properties} | more
    function = {"name": "save", "description": "Saves.", "parameters": schema}
    return {
        "chat/completions": [{"type": "function", "function": function}],
        "responses": [{"type": "function", **function}],
        "messages": [{"name": "save", "description": "Saves.", "input_schema": schema}],
    }[route]


class Model:
    """Plays one family's model, with one token in each step."""

    def __init__(self, api, script, monkeypatch):
        self._api, self._script, self._patch = api, script, monkeypatch

    def __call__(self, name, **defaults):
        self.name, self._tokenizer = name, chat_templates.template(name).tokenizer
        template = chat_templates.template(name)
        self._api.change_model(self._patch, template=template, tokenizer=self._tokenizer, defaults=defaults)
        return self

    def post(self, route, reply="Done.", messages=(QUESTION,), **fields):
        body = {"input" if route == "responses" else "messages": messages} | fields
        return self.answers(lambda: self._api.http.post(f"/v1/{route}", json=body).raise_for_status(), reply)

    def answers(self, ask, text):
        with ThreadPoolExecutor() as pool:
            answer, request = pool.submit(ask), None
            while not isinstance(request, Request):  # An earlier request may still be cancelled.
                while not self._script.link.ready(0.01):
                    assert not answer.done(), answer.result()
                request = self._script.hear()
            self.prompt = self._tokenizer.decode(request.prompt, keep_special=True)
            for token in self._tokenizer.encode(text, add_special=False):
                self._script.say(request, [token])
            self._script.say(request, [min(self._tokenizer.stop_tokens)], finish="stop")
            return answer.result()

    def sees(self, route, **fields):
        self.post(route, **fields)
        return self.prompt

    def call(self, tool, arguments):
        """Return the call as the template writes it."""
        tokens = chat_templates.reply_tokens(self.name, tools_for(ROUTES[0]), "", "", [(tool, arguments)])
        return self._tokenizer.decode(tokens[:-1], keep_special=True).rpartition("</think>")[2].lstrip()


@pytest.fixture
def model_of(api, script, monkeypatch):
    return Model(api, script, monkeypatch)


def gist(route, response, stream):
    """Return the reasoning, content and call arguments. For a stream, they come from the deltas alone."""
    if route == "chat/completions":
        chunks = events(response.text) if stream else [response.json()]
        parts = [chunk["choices"][0]["delta" if stream else "message"] for chunk in chunks]
        calls = [call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ())]
        texts = [[part.get(key) or "" for part in parts] for key in ("reasoning_content", "content")] + [calls]
    elif route == "responses" and stream:
        kinds = ("reasoning_text", "output_text", "function_call_arguments")
        texts = [[e["delta"] for e in events(response.text) if e["type"] == f"response.{k}.delta"] for k in kinds]
    elif route == "responses":
        items = response.json()["output"]
        texts = [[i["content"][0]["text"] for i in items if i["type"] == kind] for kind in ("reasoning", "message")]
        texts.append([item.get("arguments", "") for item in items])
    else:
        parts = [each.get("delta", {}) for each in events(response.text)] if stream else response.json()["content"]
        parts = [part | {"partial_json": json.dumps(part["input"])} if "input" in part else part for part in parts]
        texts = [[part.get(key, "") for part in parts] for key in ("thinking", "text", "partial_json")]
    reasoning, content, arguments = map("".join, texts)
    return reasoning, content, json.loads(arguments or "null")


def qwen(parameters):
    return f"<tool_call>\n<function=save>\n{parameters}\n</parameter>\n</function>\n</tool_call>"


DEEPSEEK = (
    f'<{DSML}tool_calls>\n<{DSML}invoke name="save">\n<{DSML}parameter name="path" string="true">a.txt'
    f"</{DSML}parameter>\n</{DSML}invoke>\n</{DSML}tool_calls>"
)
PATH = {"path": "a.txt"}
NAMED = "A <tool_call> block is not needed."
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SLIPS = {
    "no closer": (
        "qwen3.5",
        False,
        qwen("<parameter=path>\na.txt\n<parameter=text>\nhi"),
        ("", "", PATH | {"text": "hi"}),
    ),
    "two closers": ("qwen3.5", False, qwen("<parameter=path>\na.txt\n</parameter>"), ("", "", PATH)),
    "no opener": ("qwen3.5", False, "Saving.\n\n" + qwen("<parameter=path>\na.txt")[12:], ("", "Saving.", PATH)),
    "a call in reasoning": ("deepseek4", True, f"Hm.\n\n{DEEPSEEK}", ("Hm.", "", PATH)),
    "a named opener": ("qwen3.5", True, f"{NAMED}</think>Done.", (NAMED, "Done.", None)),
    "digits": ("qwen3.5", False, qwen("<parameter=id>\n42"), ("", "", {"id": "42"})),
    "a Python list": ("qwen3.5", False, qwen("<parameter=tags>\n['a', 'b']"), ("", "", {"tags": ["a", "b"]})),
    "a second thought": ("gemma4", False, "<|channel>thought\n<channel|>Done.", ("", "Done.", None)),
    "channels": ("gpt-oss", True, f"{ANALYSIS}<|channel|>final<|message|>Done.", ("Hm.", "Done.", None)),
    "a preamble and no last brace": (
        "gpt-oss",
        True,
        f"{ANALYSIS}<|channel|>commentary<|message|>Saving.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.save <|constrain|>json<|message|>{"id": 42',
        ("Hm.", "Saving.", {"id": "42"}),
    ),
    "a call in the analysis": (
        "gpt-oss",
        True,
        f"<|channel|>analysis<|message|>Hm.<|start|>assistant to=functions.save<|message|>{json.dumps(PATH)}",
        ("Hm.", "", PATH),
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("slip", SLIPS)
def test_malformed_markup_does_not_lose_the_turn(model_of, route, slip):
    name, thinks, text, expected = SLIPS[slip]
    for stream in (False, True):
        fields = dict(tools=tools_for(route), stream=stream, chat_template_kwargs={"enable_thinking": thinks})
        assert gist(route, model_of(name).post(route, text, **fields), stream) == expected


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_free_form_tool_in_responses(api, model_of, name):
    model, grammar = model_of(name), {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    fields = dict(tools=[{"type": "custom", "name": "apply_patch", "format": grammar}], reasoning={"effort": "none"})
    text = model.call("apply_patch", {"input": PATCH})
    whole = model.post("responses", text, **fields).json()
    (call,) = openai.types.responses.Response.model_validate(whole).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert "start: PATCH" in model.prompt

    heard = events(model.post("responses", text, stream=True, **fields).text)
    heard = list(map(TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python, heard))
    deltas = [event.delta for event in heard if event.type == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 5) == (PATCH, True)
    assert [event.input for event in heard if event.type == "response.custom_tool_call_input.done"] == [PATCH]

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched."}
    later = model.sees("responses", messages=[QUESTION, *whole["output"], output], **fields)
    assert "Patched." in later.partition(text)[2]

    forced = {"tool_choice": {"type": "custom", "name": "apply_patch"}}
    assert model.post("responses", text, **fields, **forced).json()["output"][0]["input"] == PATCH
    renamed = model.call("apply_patch", {"patch": PATCH})
    assert model.post("responses", renamed, **fields).json()["output"][0]["input"] == PATCH


def test_a_free_form_tool_in_chat(model_of):
    model, fields = model_of("qwen3"), {"tools": [{"type": "custom", "custom": {"name": "apply_patch"}}]}
    text = model.call("apply_patch", {"input": PATCH})
    escaped = text.replace("🦙", "\\ud83e\\udd99")
    whole = model.post(ROUTES[0], escaped, **fields).json()
    (call,) = openai.types.chat.ChatCompletion.model_validate(whole).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "apply_patch", PATCH)
    deltas = [
        each["choices"][0]["delta"] for each in events(model.post(ROUTES[0], escaped, stream=True, **fields).text)
    ]
    assert "".join(call["custom"]["input"] for each in deltas for call in each.get("tool_calls", ())) == PATCH
    assert text in model.sees(ROUTES[0], messages=[QUESTION, whole["choices"][0]["message"]], **fields)


def test_codexs_tool_search_added_tools_and_messages_between_agents(model_of):
    model, found = model_of("qwen3"), [{"type": "namespace", "name": "files", "tools": tools_for("responses")}]
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": TEXT}}}
    task = [{"type": "input_text", "text": "Payload:"}, {"type": "encrypted_content", "encrypted_content": "TASK"}]
    items = [{"type": "additional_tools", "tools": [search]}, {"type": "agent_message", "content": task}]
    text = model.call("tool_search", {"query": "save"})
    streamed = events(model.post("responses", text, items, stream=True).text)
    (call,) = openai.types.responses.Response.model_validate(streamed[-1]["response"]).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "save"})
    assert "user\nPayload:\nTASK" in model.prompt

    items += [call.to_dict(), {"type": "tool_search_output", "call_id": call.call_id, "tools": found}] * 2
    (call,) = model.post("responses", model.call("files.save", PATH), items).json()["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("files", "save", PATH)
    assert "Tools found: files.save" in model.prompt.partition(text)[2]


def test_claude_codes_tool_references_and_effort_for_a_turn(model_of):
    result = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "save"}]}
    messages = [QUESTION, {"role": "user", "content": [result], "output_config": {"effort": "max"}}]
    prompt = model_of("deepseek4").sees("messages", messages=messages, thinking={"type": "adaptive"})
    assert ("Tool found: save" in prompt, prompt.startswith("Reasoning Effort: Absolute maximum")) == (True, True)


def test_messages_gives_no_part_of_a_call_that_the_model_abandoned(model_of):
    text = '<tool_call>{"name": "save", "arguments": {"tags": ["a", "b'
    assert gist("messages", model_of("qwen3").post("messages", text, tools=tools_for("messages")), False)[2] == {}


@pytest.mark.parametrize("route", ROUTES)
def test_gemma_sees_parameters_that_are_named_like_keywords(model_of, route):
    model, names = model_of("gemma4"), ("description", "type", "properties", "required", "nullable")
    flat = {name: TEXT | {"description": "A."} for name in names}
    nested = {"type": "object", "properties": flat}
    tools = tools_for(route, flat | {"one": nested, "many": {"type": "array", "items": nested}})
    given = dict.fromkeys(names, "x")
    assert gist(route, model.post(route, model.call("save", given), tools=tools), False) == ("", "", given)
    assert [model.prompt.count(f'{name}:{{description:<|"|>A.') for name in names] == [3] * 5


@pytest.mark.parametrize("name", FAMILIES)
def test_parameters_behind_references_and_combinators_reach_the_model(model_of, name):
    def holding(key):
        return {"type": "object", "properties": {key: TEXT}}

    properties = {
        "a": {"$ref": "#/$defs/a"},
        "b": {"anyOf": [holding("in_any_of"), {"type": "null"}]},
        "c": holding("in_nullable") | {"type": ["object", "null"]},
        "d": {"type": "array", "items": {"type": "object", "properties": {"e": {"oneOf": [holding("in_items")]}}}},
    }
    tools = tools_for(ROUTES[0], properties, allOf=[holding("in_all_of")], **{"$defs": {"a": holding("in_ref")}})
    prompt = model_of(name).sees(ROUTES[0], tools=tools)
    assert [key for key in ("in_ref", "in_any_of", "in_nullable", "in_items", "in_all_of") if key not in prompt] == []


def compacted(route, steps):
    """Return a system message and some calls, each with its result."""
    messages = [{"role": "system", "content": "SUMMARY"}]
    for step in map(str, range(steps)):
        given, result = {"path": f"FILE{step}"}, f"SAVED{step}"
        function = {"name": "save", "arguments": json.dumps(given)}
        messages += {
            "chat/completions": [
                {"role": "assistant", "tool_calls": [{"id": step, "function": function}]},
                {"role": "tool", "tool_call_id": step, "content": result},
            ],
            "responses": [
                {"type": "function_call", "call_id": step, **function},
                {"type": "function_call_output", "call_id": step, "output": result},
            ],
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": step, "name": "save", "input": given}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": step, "content": result}]},
            ],
        }[route]
    return messages


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_history_without_a_users_turn_keeps_every_message_and_its_prefix(model_of, name, route):
    model, tools = model_of(name), tools_for(route)
    first, second = (model.sees(route, messages=compacted(route, steps), tools=tools) for steps in (1, 2))
    assert all(word in second for word in ("SUMMARY", "FILE0", "SAVED0", "FILE1", "SAVED1"))
    assert first.partition("SAVED0")[0] == second.partition("SAVED0")[0]
    assert "SAVED0" in model.sees(route, messages=compacted(route, 1)[::2], tools=tools)  # The call is gone too.


def test_no_turn_is_added_to_a_chat_that_the_template_takes(model_of):
    messages = [{"role": "assistant", "content": "Hello."}, QUESTION]
    for name in ONE_PER_PARSER:
        assert model_of(name).sees(ROUTES[0], messages=messages) == chat_templates.template(name).render(messages)


def switches(route, on):
    own = {
        "chat/completions": {"reasoning_effort": "high" if on else "none"},
        "responses": {"reasoning": {"effort": "high" if on else "none"}},
        "messages": {"thinking": {"type": "enabled" if on else "disabled"}},
    }[route]
    return [
        own,
        {"enable_thinking": on},
        {"reasoning": {"enabled": on}},
        {"reasoning_effort": "high" if on else "none"},
        {"think": on},
        *({"chat_template_kwargs": {key: on}} for key in ("thinking", "enable_thinking")),
    ]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "deepseek4"])
@pytest.mark.parametrize("on", [False, True])
def test_any_spelling_of_the_thinking_switch_beats_any_default(model_of, name, route, on):
    expected = chat_templates.template(name).render([QUESTION], enable_thinking=on)
    for key in ("thinking", "enable_thinking"):
        assert model_of(name, chat_template_kwargs={key: on}).sees(route) == expected
        model = model_of(name, chat_template_kwargs={key: not on})
        for fields in switches(route, on):
            assert model.sees(route, **fields) == expected, fields
        for fields in switches(route, not on)[:2]:
            assert model.sees(route, **fields, chat_template_kwargs={key: on}) == expected, fields


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("prefills", [False, True])
def test_a_last_message_from_the_assistant_is_continued_where_the_protocol_or_the_flag_says(model_of, route, prefills):
    model = model_of("qwen3.5", prefill_assistant=prefills)
    response = model.post(route, " saved.", [QUESTION, {"role": "assistant", "content": "It is"}])
    continued = model.prompt.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nIt is")
    assert continued == (prefills or route == "messages")
    assert not continued or gist(route, response, False) == ("", " saved.", None)


def test_prefill_continues_reasoning_and_the_request_can_turn_it_off(model_of):
    model = model_of("qwen3.5", prefill_assistant=True)
    messages = [QUESTION, {"role": "assistant", "reasoning_content": "Let me"}]
    assert gist(ROUTES[0], model.post(ROUTES[0], " see.</think>Yes.", messages), False) == (" see.", "Yes.", None)
    assert model.prompt.endswith("assistant\n<think>\nLet me")
    assert model.sees(ROUTES[0], messages=messages, continue_final_message=False).endswith("assistant\n<think>\n")


def test_verbosity_reaches_the_model(model_of):
    model = model_of("qwen3.5")
    low, medium, high = (model.sees(ROUTES[0], verbosity=level) for level in ("low", "medium", "high"))
    assert ("brief" in low, "detailed" in high, medium) == (True, True, model.sees(ROUTES[0]))
    assert model.sees("responses", text={"verbosity": "low"}) == low


@pytest.mark.parametrize(
    ("route", "name", "value", "neutral"),
    [
        ("chat/completions", "chat_template", "{{ messages }}", None),
        ("chat/completions", "documents", [{"text": "A."}], []),
        ("chat/completions", "add_special_tokens", True, False),
        ("chat/completions", "echo", True, False),
        ("chat/completions", "reasoning_format", "deepseek-legacy", "auto"),
        ("chat/completions", "parse_tool_calls", False, True),
        ("chat/completions", "chat_template_kwargs", {"enable_thinking": "false"}, {"enable_thinking": None}),
        ("responses", "context_management", [{"type": "compaction"}], []),
        ("responses", "reasoning", {"mode": "pro"}, {"mode": "standard", "summary": "auto"}),
        ("messages", "mcp_servers", [{"type": "url", "name": "files"}], []),
        ("messages", "container", "container_1", None),
        (
            "messages",
            "context_management",
            {"edits": [{"type": "clear_tool_uses_20250919"}]},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
    ],
)
def test_a_field_without_effect_is_refused_by_name(api, model_of, route, name, value, neutral):
    assert model_of("qwen3").post(route, **{name: neutral}).status_code == 200
    api.service.engine.client.close()  # A request that is wrongly accepted gets a 503 rather than waiting.
    response = api.http.post(f"/v1/{route}", json={"messages": [QUESTION], "input": "?", name: value})
    assert (response.status_code, name in response.json()["error"]["message"]) == (400, True)
