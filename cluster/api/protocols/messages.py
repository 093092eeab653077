"""Anthropic's POST /v1/messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tandem.cluster.api.errors import ApiError, unsupported
from tandem.cluster.api.generation.fields import MAX_STOPS, ApiModel, LimitedSchema, ResponseFormat, Stop, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.content import Content, ContentPart, content_text, part_text, tool_result_text
from tandem.cluster.api.protocols.conversation import conversation_job, make_tool, prompt_length, tool_settings
from tandem.cluster.api.protocols.fields import MAX_MESSAGES, MAX_TOOLS, ConversationFields, Mode, Refused, ToolName
from tandem.cluster.api.protocols.formatting import Block, BlocksFormatter, Event, new_id
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation, Effort
from tandem.cluster.text.tool_parsers.json_values import parse_arguments

# Claude Code starts its system prompt with this line. It differs in every request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ContentBlock(ContentPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False


class TurnConfig(ApiModel):
    effort: Effort | None = None  # The effort applies from this turn on.


class Turn(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | list[ContentBlock], expecting("a string or content blocks")]
    output_config: TurnConfig = TurnConfig()


class MessagesTool(ApiModel):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: LimitedSchema | None = None
    strict: bool = False


class MessagesToolChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ContextEdit(ApiModel):
    type: str


class ContextManagement(ApiModel):
    edits: list[ContextEdit] = Field(default_factory=list)


class OutputConfig(ApiModel):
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


async def create_message(service: Service, request: MessagesRequest) -> GenerationResponse:
    conversation = _conversation(request)
    job = await conversation_job(service, request, conversation, param="messages", schema_param="output_config.format")
    return GenerationResponse(Generation(service, job), _MessagesFormatter(service.model.name), request.stream)


async def count_tokens(service: Service, request: MessagesRequest) -> int:
    return await prompt_length(service, _conversation(request), "messages")


def _conversation(request: MessagesRequest) -> Conversation:
    system = _BILLING_LINE.sub("", content_text(request.system, "system"))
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
        schema=(request.output_config.format or request.output_format).output_schema(),
        thinking=request.wants_thinking(),
        default_thinking=None if request.effort() else False,  # Anthropic's own effort only sets the level.
        effort=request.effort() or next(filter(None, efforts), request.output_config.effort),
        variables=request.chat_template_kwargs,
        **tool_settings(tools, _MODES[choice.type], only, parallel=not (only or choice.disable_parallel_tool_use)),
    )
    return conversation.with_prefill() if conversation.can_prefill else conversation


def _messages_of(turn: Turn, param: str) -> Iterator[history.Message]:
    """Yield a turn's messages for the template. Each tool result becomes a message of its own."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(turn.content):
        if block.type == "tool_result":
            result = "Error: " * block.is_error + tool_result_text(block.content, f"{param}[{index}].content")
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
        elif block.type == "tool_use" and turn.role == "assistant":
            calls.append(history.tool_call_entry(block.id, block.name, block.input))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            texts.append(part_text(block, f"{param}[{index}]"))
    if texts or turn.role == "assistant":
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": turn.role, "content": "\n".join(texts)} | {key: value for key, value in extras.items() if value}


class _MessagesFormatter(BlocksFormatter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.id = new_id("msg_")
        self._envelope = {"id": self.id, "type": "message", "role": "assistant", "model": model}

    def stream_start(self, generation: Generation) -> bytes:
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
        return self._encode({"type": "message_start", "message": self._envelope | empty})

    def keep_alive(self) -> bytes:
        return self._encode({"type": "ping"})

    def stream_error(self, error: ApiError) -> bytes:
        return self._encode(error.anthropic_body)

    def _start_events(self, block: Block) -> list[Event]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def _delta_events(self, block: Block, text: str) -> list[Event]:
        kind, key = {
            "reasoning": ("thinking_delta", "thinking"),
            "content": ("text_delta", "text"),
            "arguments": ("input_json_delta", "partial_json"),
        }[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def _stop_events(self, block: Block) -> list[Event]:
        stop: Event = {"type": "content_block_stop", "index": block.index}
        signature = {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": block.id}}
        return [stop | signature, stop] if block.kind == "reasoning" else [stop]

    def _response(self, last: Delta, generation: Generation) -> dict[str, Any]:
        by_string = last.finish == "stop" and last.stop_string
        return self._envelope | {
            "content": [_content_block(block, truncated=last.finish == "length") for block in self._blocks],
            "stop_reason": "stop_sequence" if by_string else _STOP_REASONS[str(last.finish)],
            "stop_sequence": by_string or None,
            "usage": _usage(generation),
            "timings": generation.timings(),
        }

    def _final_events(self, response: dict[str, Any]) -> list[Event]:
        delta = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        totals = {key: response[key] for key in ("usage", "timings")}
        return [{"type": "message_delta", "delta": delta, **totals}, {"type": "message_stop"}]


def _content_block(block: Block, truncated: bool = False) -> dict[str, Any]:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # Clients drop a block without a signature, but never check it.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.parts else ""}
    # A client cannot tell that the model abandoned a call, so it gets partial input only when `max_tokens` cut the
    # call.
    given = parse_arguments(block.text, partial=truncated)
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
