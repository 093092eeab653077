"""Renders a conversation with gpt-oss's template, which refuses or drops much that other templates take."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.harmony.output import ANALYSIS, FINAL, REASONING, TOOL_PARSER, HarmonySpec
from tandem.cluster.text.chat.history import Message
from tandem.cluster.text.chat.output_spec import OutputSpec, ReasoningMarkers
from tandem.cluster.text.chat.template import thinking_setting
from tandem.cluster.text.grammar.json_schema import COMBINATORS
from tandem.cluster.text.tool_parsers.base import Tool, ToolParser
from tandem.cluster.text.tool_parsers.harmony import NEXT_MESSAGE

_NESTING = ("properties", "$ref", "$defs", "definitions", *COMBINATORS)


class HarmonyFormat(ChatFormat):
    def render(self, conversation: Conversation, defaults: Mapping[str, Any] = {}) -> tuple[str, OutputSpec]:
        """The model has no switch for its reasoning. To turn that off, the prompt ends with an empty analysis."""
        variables, escape = self._variables(conversation, defaults), self._template.tokenizer.escape
        if closed := thinking_setting(variables) is False:
            variables["reasoning_effort"] = self._levels[0]
        text = self._template.render(self._adapt_messages(conversation), **variables)
        prefix = conversation.content_prefix or ("" if closed else conversation.reasoning_prefix)
        opened = bool(prefix) and not conversation.content_prefix
        if prefix:
            text += (ANALYSIS if opened else FINAL) + escape(prefix)
        elif closed:
            text += ANALYSIS + NEXT_MESSAGE
        spec = HarmonySpec(
            reasoning=REASONING,
            starts_in_reasoning=opened,
            reasoning_closed=closed or bool(conversation.content_prefix),
            prefix=prefix,
        )
        return text, self._with_request(spec, conversation)

    def _adapt_messages(self, conversation: Conversation) -> list[Message]:
        """The template takes reasoning as `thinking`, and either that or content beside a call."""
        conversation = replace(conversation, messages=list(map(_without_inline_reasoning, conversation.messages)))
        messages = history.move_call_text_to_reasoning(super()._adapt_messages(conversation))
        return [each | {"thinking": each.get("reasoning_content") or None} for each in messages]

    def _adapt_tool(self, tool: Tool) -> Tool:
        """The template needs a description, and shows only flat parameters in full."""
        listed = tool.parameters.get("properties")
        flat = {key: _described(each) for key, each in listed.items()} if isinstance(listed, dict) else {}
        about = _with_note(tool.description, {k: tool.parameters[k] for k in _NESTING[1:] if k in tool.parameters})
        description = "\n// ".join(about.splitlines())  # It is a comment in TypeScript.
        return replace(tool, description=description, parameters=tool.parameters | {"properties": flat})

    def _detect_reasoning(self) -> ReasoningMarkers:
        return REASONING

    def _detect_tool_parser(self) -> ToolParser:
        return TOOL_PARSER

    def _detect_effort_levels(self) -> list[str]:
        """The template takes any word, but the model knows only these."""
        return ["low", "medium", "high"]


def _without_inline_reasoning(message: Message) -> Message:
    """A client sends back the thought that a `reasoning_format` of `none` left in the content."""
    opening, closing = REASONING.inline_tags
    if message["role"] != "assistant" or not message["content"].startswith(opening):
        return message
    thought, _, answer = message["content"].removeprefix(opening).partition(closing)
    return message | {"content": answer, "reasoning_content": message.get("reasoning_content") or thought}


def _described(schema: Any) -> Any:
    """Move what the template would skip or fail on into the parameter's description, as JSON."""
    if not isinstance(schema, dict):
        return schema
    items, kind = schema.get("items"), schema.get("type")
    moved = {key for key in _NESTING if key in schema}
    if isinstance(items, dict) and not items.keys().isdisjoint((*_NESTING, "items", "enum", "description")):
        moved.add("items")
    if isinstance(kind, list):
        moved |= schema.keys() & {"items", "enum"}
    if "enum" in schema and (kind != "string" or not isinstance(schema.get("default", ""), str)):
        moved.add("enum")
    kept = {key: value for key, value in schema.items() if key not in moved}
    about = _with_note(schema.get("description"), {key: value for key, value in schema.items() if key in moved})
    return kept | {"description": about}


def _with_note(description: object, schema: Mapping[str, Any]) -> str:
    note = f" JSON Schema: {json.dumps(schema, ensure_ascii=False)}" if schema else ""
    return f"{description or ''}{note}".lstrip()
