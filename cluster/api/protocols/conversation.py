"""Turns a conversation into a job. Chat completions, responses and messages all use this path."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tandem.cluster.api.errors import ApiError, invalid, unsupported
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.job import Job, encode_prompt, make_job
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.fields import Mode, Verbosity
from tandem.cluster.api.protocols.images import ConversationImages
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.output_spec import OutputSpec
from tandem.cluster.text.chat.template import TemplateError
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.base import Tool

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_MARKUP_LENGTH = 32  # A template adds about this many characters to a message.
_LONG_TEXT, _MAX_COUNTED_TEXT = 1 << 20, 20 << 20
_VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def make_tool(name: str, description: str | None, parameters: Schema | None, strict: bool) -> Tool:
    return Tool(name, description, parameters or Tool(name).parameters, strict)


def with_verbosity(messages: list[history.Message], verbosity: Verbosity) -> list[history.Message]:
    """Ask for the verbosity in the system message, because open models have no such setting."""
    if verbosity not in _VERBOSITY_NOTES or not messages:
        return messages
    at = int(messages[0]["role"] == "system")
    return [*messages[:at], {"role": "system", "content": _VERBOSITY_NOTES[verbosity]}, *messages[at:]]


def tool_settings(tools: Sequence[Tool], mode: Mode, only: Sequence[str] | None, parallel: bool) -> dict[str, Any]:
    """Return the tool fields of a `Conversation`. If `only` is given, it names the tools that may be called."""
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise invalid("tools", "Two tools have the same name.")
    for name in only or ():
        if name not in by_name:
            raise invalid("tool_choice", f"`tool_choice` names `{name}`, which is not in `tools`.")
    allowed = () if mode == "none" else tuple(tools if only is None else map(by_name.__getitem__, dict.fromkeys(only)))
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "`tool_choice` asks for a call, but there are no `tools`.")
    # Only a grammar can keep the model from calling a tool that it sees, and only a forced call has one.
    shown = tuple(tools) if mode == "required" else allowed
    return {"tools": shown, "allowed_tools": allowed, "must_call": mode == "required", "parallel": parallel}


async def conversation_job(
    service: Service,
    fields: GenerationFields,
    conversation: Conversation,
    *,
    param: str,
    schema_param: str,
    logprobs: int | None = None,
) -> Job:
    """Render, tokenise and validate a conversation. Errors name the fields as `param` and `schema_param`."""
    images = ConversationImages(service, conversation)

    def encode(text: str) -> list[int]:
        return encode_prompt(service, text, param, add_special=False)

    def prepare() -> Job:
        text, spec = _render(service.model, images.conversation, param)
        if images and len(text) > _LONG_TEXT:
            encode(text)  # This refuses a text far beyond the context, which its pieces might each fit.
        job = make_job(
            service,
            fields,
            [images.encode(text, encode, fields.cache_salt)],
            param=param,
            logprobs=logprobs,
            continues_prompt=bool(spec.prefix),
            spec=spec,
            schema_param=schema_param if spec.schema is not None and not spec.must_call else "tools",
        )
        decoded = images.decode()  # No pixel is decoded for a request that is refused anyway.
        return replace(job, requests=[replace(each, images=decoded) for each in job.requests]) if decoded else job

    await images.fetch()
    return await service.preprocess(math.inf if images else _work_estimate(images.conversation), prepare)


async def prompt_length(service: Service, conversation: Conversation, param: str) -> int:
    images = ConversationImages(service, conversation)

    def count() -> int:
        if len(text := _render(service.model, images.conversation, param)[0]) > _MAX_COUNTED_TEXT:
            raise ApiError(413, f"The prompt has over {_MAX_COUNTED_TEXT:,} characters.", code="request_too_large")
        return len(images.encode(text, lambda piece: service.model.tokenizer.encode(piece, add_special=False)))

    await images.fetch()
    return await service.preprocess(math.inf if images else _work_estimate(images.conversation), count, generates=False)


async def prompt_text(service: Service, conversation: Conversation, param: str) -> str:
    if images := ConversationImages(service, conversation):
        raise unsupported(param, "Rendering an image as text")

    def render() -> str:
        return service.model.tokenizer.unescape(_render(service.model, images.conversation, param)[0])

    return await service.preprocess(_work_estimate(images.conversation), render, generates=False)


def _work_estimate(conversation: Conversation) -> float:
    """Estimate the work of rendering, in characters. It is infinite unless the conversation is plain text."""
    values = [conversation.content_prefix, conversation.reasoning_prefix]
    values += [value for message in conversation.messages for value in message.values()]
    plain = not conversation.tools and conversation.schema is None and all(isinstance(each, str) for each in values)
    if not plain or not all(isinstance(each, bool) for each in conversation.variables.values()):
        return math.inf
    return sum(map(len, values)) + _MARKUP_LENGTH * len(conversation.messages)


def _render(model: ServedModel, conversation: Conversation, param: str) -> tuple[str, OutputSpec]:
    if model.chat_format is None:
        raise ApiError(400, "This model has no chat template. Use /v1/completions.", code="no_chat_template")
    if not conversation.messages:
        raise invalid(param, f"`{param}` holds nothing to reply to.")
    for name in _RESERVED_VARIABLES:
        if name in conversation.variables:
            raise unsupported(f"chat_template_kwargs.{name}")
    conversation = conversation.with_opening(
        model.defaults.get("opening_system", ""), model.defaults.get("opening_messages", [])
    )
    try:
        text, spec = model.chat_format.render(conversation, model.defaults.get("chat_template_kwargs", {}))
    except (TemplateError, RecursionError) as error:
        raise invalid(param, str(error)) from None
    if conversation.content_prefix and (spec.must_call or spec.schema is not None):
        raise unsupported(param, "Continuing a reply under a schema or a forced call")
    return text, spec
