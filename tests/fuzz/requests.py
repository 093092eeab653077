"""Fuzzes request bodies through the whole API and real templates. A scripted engine answers with `reply`."""

import asyncio
import functools
import json
import threading
import zlib
from unittest import mock

from fuzz.conversations import ARGUMENTS, FUNCTION, KEYWORDS, MARKUP, SCHEMA, TOOL, reply_of
from fuzz.mutation import parsed, spelled
from support.engines.engine import plan_for
from support.models import chat_templates
from support.models.tiny import tiny_model
from support.servers.api import Engine, Script, model_with
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.routes import create_api
from tandem.cluster.api.protocols.chat_completions import ChatCompletionRequest
from tandem.cluster.api.protocols.completions import CompletionRequest
from tandem.cluster.api.protocols.messages import MessagesRequest
from tandem.cluster.api.protocols.responses import ResponsesRequest
from tandem.cluster.deployments.router.prefix_hashes import prefix_hashes
from tandem.cluster.text.chat import output_spec
from tandem.cluster.text.grammar.validation import grammar_error
from tandem.workers.protocol.messages import Cancel, GrammarVocab, Logprobs, Request

_KINDS = (ChatCompletionRequest, CompletionRequest, MessagesRequest, ResponsesRequest)
WORDS = [*{name: None for kind in _KINDS for name in kind.model_fields}, *KEYWORDS, *MARKUP]
WORDS += ["system", "developer", "assistant", "tool", "required", "none", "namespace", "web_search", "high", "refusal"]

_VALIDATED_SHARE = 8  # Validation starts a process, so only one grammar in this many is validated.

_TEXT = [{"type": "text", "text": "Hi"}]
_CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": _TEXT},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Rain"},
]
_ITEMS = [
    {"role": "user", "content": "Hi"},
    {"type": "reasoning", "summary": _TEXT},
    {"type": "function_call", "call_id": "c", **_CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": "Rain"},
]
_USE = {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}
_TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, _USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": _TEXT}]},
]
_FUNCTIONS = [{"type": "function", **FUNCTION}, {"type": "namespace", "name": "n", "tools": [{"type": "web_search"}]}]
BODIES = [
    ("/v1/chat/completions", {"messages": _CHAT, "tools": [TOOL], "stream": True, "logprobs": True, "stop": ["z"]}),
    ("/v1/chat/completions", {"messages": _CHAT[1:2], "tools": [TOOL], "tool_choice": "required", "seed": 1}),
    ("/v1/completions", {"prompt": "ba", "response_format": {"type": "json_schema", "schema": SCHEMA}, "top_p": 0.5}),
    ("/v1/completions", {"prompt": [[5, 6], "ba"], "n": 2, "logprobs": 1, "logit_bias": {"5": 1}, "max_tokens": 4}),
    ("/v1/responses", {"input": _ITEMS, "tools": _FUNCTIONS, "stream": False, "metadata": {"a": "b"}}),
    ("/v1/messages", {"messages": _TURNS, "system": _TEXT, "tools": [{"name": "weather", "input_schema": SCHEMA}]}),
    ("/v1/messages/count_tokens", {"messages": _TURNS, "chat_template_kwargs": {"enable_thinking": True}}),
    ("/tokenize", {"content": "ba", "add_special": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]


def seeds():
    families = chat_templates.ONE_PER_PARSER
    return spelled(
        {"how": f"{family} {path}", "body": body, "reply": reply_of(family)}
        for path, body in BODIES
        for family in (families if "tools" in body else families[:1])
    )


def run(data):
    case = parsed(data, how=str, reply=str)
    family, _, path = case["how"].partition(" ") if case else ("", "", "")
    if family not in chat_templates.ONE_PER_PARSER or path not in dict(BODIES):
        return False
    body = case.get("body")
    content = (body if isinstance(body, str) else json.dumps(body)).encode(errors="surrogatepass")
    prefix_hashes(content)
    with mock.patch.object(output_spec, "grammar_error", _some_errors):
        status, answer = _server(family).post(path, content, case["reply"])
    assert status == 200 or 400 <= status < 500, (status, answer)
    if status != 200:
        assert json.loads(answer)["error"]["message"]
    return status == 200


def _some_errors(grammar):
    return "" if zlib.crc32(grammar.encode()) % _VALIDATED_SHARE else grammar_error(grammar)


@functools.cache
def _server(family):
    return Server(chat_templates.template(family))


class Server:
    def __init__(self, template):
        self._script, self._loop = Script(), asyncio.new_event_loop()
        plan = plan_for(tiny_model("qwen3", 2).gguf, ctx_size=8192)
        self._service = Service(model_with(template), Engine(plan, self._script.front))
        self._app, self._reply, self._asked = create_api(self._service), [], []
        threading.Thread(target=self._answer, daemon=True).start()

    def post(self, path, content, reply):
        self._reply = [*self._service.model.tokenizer.encode(reply[:1000], add_special=False), 1]
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": content})

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        self._loop.run_until_complete(self._app(scope, incoming.get, send))
        while self._asked:
            request = self._asked.pop()
            assert min(request.prompt) >= 0 and max(request.prompt) < self._service.model.vocab_size
            assert 0 < request.max_tokens <= self._service.engine.plan.max_model_len - len(request.prompt)
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)

    def _answer(self):
        while True:
            request = self._script.link.receive(Request | Cancel | GrammarVocab)
            if isinstance(request, Request):
                self._asked.append(request)
                tokens = self._reply[: request.max_tokens if len(self._asked) < 3 else 1]
                logprobs = None if request.logprobs is None else [Logprobs(-1.0, [5], [-0.5])] * len(tokens)
                finish = "stop" if tokens == self._reply else "length"
                self._script.say(request, tokens, logprobs=logprobs, finish=finish)
