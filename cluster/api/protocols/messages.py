"""Anthropic's POST /v1/messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tandem.cluster.api.errors import ApiError, unsupported
from tandem.cluster.api.generation.fields import MAX_STOPS, Fields, LimitedSchema, ResponseFormat, Stop, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.blocks_formatter import Block, BlocksShape, Event
from tandem.cluster.api.protocols.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    ConversationFields,
    Mode,
    Part,
    Refused,
    ToolName,
    continuing,
    conversation_job,
    ends_with_reply,
    make_tool,
    part_text,
    prompt_length,
    result_of,
    text_of,
    tool_settings,
)
from tandem.cluster.api.protocols.encoding import new_id
from tandem.cluster.api.protocols.streaming import Reply
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation, Effort
from tandem.cluster.text.tool_parsers.json_values import arguments_object

# Claude Code opens its system prompt with this. It differs in every request, so no prefix would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ContentBlock(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False


class TurnConfig(Fields):
    effort: Effort | None = None  # It holds from this turn on.


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | list[ContentBlock], expecting("a string or content blocks")]
    output_config: TurnConfig = TurnConfig()


class MessagesTool(Fields):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: LimitedSchema | None = None
    strict: bool = False


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ContextEdit(Fields):
    type: str


class ContextManagement(Fields):
    edits: list[ContextEdit] = Field(default_factory=list)


class OutputConfig(Fields):
    effort: Effort | None = None
    format: ResponseFormat | None = None
    task_budget: Refused = None


class MessagesRequest(ConversationFields):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = ""
    tools: list[MessagesTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    context_management: ContextManagement = ContextManagement()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()
    stop: list[Stop] = Field(default_factory=list, alias="stop_sequences", max_length=MAX_STOPS)
    n: Literal[1] = 1
    compaction: Refused = None
    container: Refused = None
    mcp_servers: Refused = None
    resumption: Refused = None
    thread: Refused = None


async def create_message(service: Service, request: MessagesRequest) -> Reply:
    conversation = _conversation(request)
    job = await conversation_job(service, request, conversation, param="messages", format_param="output_config.format")
    return Reply(Generation(service, job), _MessageShape(service.model_name), request.stream)


async def count_tokens(service: Service, request: MessagesRequest) -> int:
    return await prompt_length(service, _conversation(request), "messages")


def _conversation(request: MessagesRequest) -> Conversation:
    system = _BILLING_LINE.sub("", text_of(request.system, "system"))
    messages: list[history.Message] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(request.messages):
        messages += _messages_of(turn, f"messages[{index}].content")
    for edit in request.context_management.edits:
        if not edit.type.startswith("clear_thinking"):  # The template decides how much earlier thinking is kept.
            raise unsupported("context_management", f"The `context_management` edit `{edit.type}`")
    for index, tool in enumerate(request.tools):
        if tool.type != "custom":
            raise unsupported(f"tools[{index}]", f"Anthropic's own tool `{tool.type}`")
    tools = [make_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in request.tools]
    choice = request.tool_choice
    only = [choice.name] if choice.type == "tool" else None
    efforts = (turn.output_config.effort for turn in reversed(request.messages))
    conversation = Conversation(
        messages=messages,
        schema=(request.output_config.format or request.output_format).answer_schema(),
        thinks=request.thinks(),
        thinks_by_default=None if request.effort() else False,  # Anthropic's own effort only sets the level.
        effort=request.effort() or next(filter(None, efforts), request.output_config.effort),
        variables=request.chat_template_kwargs,
        **tool_settings(tools, _MODES[choice.type], only, parallel=not (only or choice.disable_parallel_tool_use)),
    )
    return continuing(conversation) if ends_with_reply(conversation) else conversation


def _messages_of(turn: Turn, param: str) -> Iterator[history.Message]:
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(turn.content):
        if block.type == "tool_result":
            result = "Error: " * block.is_error + result_of(block.content, f"{param}[{index}].content")
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
        elif block.type == "tool_use" and turn.role == "assistant":
            calls.append(history.call_entry(block.id, block.name, block.input))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            texts.append(part_text(block, f"{param}[{index}]"))
    if texts or turn.role == "assistant":
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": turn.role, "content": "\n".join(texts)} | {key: value for key, value in extras.items() if value}


class _MessageShape(BlocksShape):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self, generation: Generation) -> bytes:
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
        return self._spelled({"type": "message_start", "message": self._envelope | empty})

    def keep_alive(self) -> bytes:
        return self._spelled({"type": "ping"})

    def failure(self, error: ApiError) -> bytes:
        return self._spelled(error.anthropic_body)

    def _opened(self, block: Block) -> list[Event]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def _grown(self, block: Block, text: str) -> list[Event]:
        kind, key = {
            "reasoning": ("thinking_delta", "thinking"),
            "content": ("text_delta", "text"),
            "arguments": ("input_json_delta", "partial_json"),
        }[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def _closed(self, block: Block) -> list[Event]:
        stop: Event = {"type": "content_block_stop", "index": block.index}
        signature = {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": block.id}}
        return [stop | signature, stop] if block.kind == "reasoning" else [stop]

    def _answer(self, last: Delta, generation: Generation) -> dict[str, Any]:
        by_string = last.finish == "stop" and last.stop_string
        return self._envelope | {
            "content": [_content_block(block, cut_short=last.finish == "length") for block in self._blocks],
            "stop_reason": "stop_sequence" if by_string else _STOP_REASONS[str(last.finish)],
            "stop_sequence": by_string or None,
            "usage": _usage(generation),
            "timings": generation.timings(),
        }

    def _ended(self, answer: dict[str, Any]) -> list[Event]:
        delta = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        totals = {key: answer[key] for key in ("usage", "timings")}
        return [{"type": "message_delta", "delta": delta, **totals}, {"type": "message_stop"}]


def _content_block(block: Block, cut_short: bool = False) -> dict[str, Any]:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # Clients drop a block that has no signature. Nothing checks it.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.parts else ""}
    # Nothing tells the client that the model broke a call off, so it must not get a part of the input to run.
    given = arguments_object(block.text, partial=cut_short)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": given}


def _usage(generation: Generation) -> dict[str, int]:
    usage = generation.usage()
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
