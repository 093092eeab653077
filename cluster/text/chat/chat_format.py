"""Detects a model's chat format by rendering probes with its template, so that a new model needs no entry here."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from tandem.cluster.text.chat import history, tool_declarations
from tandem.cluster.text.chat.history import Message
from tandem.cluster.text.chat.output_parser import OutputParser, tool_calls_in
from tandem.cluster.text.chat.output_spec import OutputSpec, ReasoningMarkers
from tandem.cluster.text.chat.template import ChatTemplate, TemplateError, thinking_setting, with_thinking
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.base import Tool, ToolParser
from tandem.cluster.text.tool_parsers.gemma4 import Gemma4ToolParser
from tandem.cluster.text.tool_parsers.json_style import HermesToolParser, Llama3ToolParser
from tandem.cluster.text.tool_parsers.json_values import parse_arguments
from tandem.cluster.text.tool_parsers.xml_style import DeepSeekV4ToolParser, QwenXmlToolParser

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
_FALLBACK_PARSER = HermesToolParser()
_TOOL_PARSERS = (_FALLBACK_PARSER, QwenXmlToolParser(), DeepSeekV4ToolParser(), Gemma4ToolParser(), Llama3ToolParser())
_REASONING_MARKERS = (ReasoningMarkers("<|channel>", "<channel|>", "thought"), ReasoningMarkers("<think>", "</think>"))

_TOOL = Tool("probe", "A probe.", {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}})
_ARGUMENTS = {"key": "ARGUMENT"}
_SYSTEM = {"role": "system", "content": "SYSTEM"}
_QUESTION = {"role": "user", "content": "QUESTION"}
_SHOWN = {"type": "string", "description": "SHOWN"}
_CALL = history.tool_call_entry("call00001", _TOOL.name, _ARGUMENTS)
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "RESULT"}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat request in the form that all protocols share."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()  # The prompt shows these tools.
    allowed_tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None
    thinking: bool | None = None  # If this is None, the effort decides, and then the server's default.
    default_thinking: bool | None = None  # This applies if the server has no default. None leaves it to the template.
    effort: Effort | None = None
    content_prefix: str = ""  # The model continues this content.
    reasoning_prefix: str = ""  # The model continues this reasoning, if there is no content to continue.
    variables: dict[str, Any] = field(default_factory=dict)

    @property
    def can_prefill(self) -> bool:
        """Whether the last message is an assistant's, without tool calls."""
        last = self.messages[-1] if self.messages else {}
        return last.get("role") == "assistant" and "tool_calls" not in last

    def with_opening(self, system: str, earlier: list[Message]) -> Self:
        """Begin with a default system prompt, unless there is one, and with these earlier messages."""
        own = list(itertools.takewhile(lambda message: message["role"] == "system", self.messages))
        default = [{"role": "system", "content": system}] if system else []
        return replace(self, messages=[*(own or default), *earlier, *self.messages[len(own) :]])

    def with_prefill(self) -> Self:
        """Make the model continue the last message: its text, or its reasoning if it has no text."""
        *earlier, last = self.messages
        reasoning = "" if last["content"] else last.get("reasoning_content", "")
        return replace(self, messages=earlier, content_prefix=last["content"], reasoning_prefix=reasoning)


class ChatFormat:
    """A template's reasoning markers and tool parser, and the message sequences that it can render."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        tokenizer = template.tokenizer
        added = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in tokenizer.added_tokens}
        self._added = set(added.values())
        self.reasoning = self._detect_reasoning()
        detected = self._detect_tool_parser()
        self.tool_parser, self._supports_tools = detected or _FALLBACK_PARSER, detected is not None

        markers = [self.tool_parser.start_tag, self.tool_parser.end_tag, *self.tool_parser.inner_markers]
        markers += [self.reasoning.start_tag, self.reasoning.end_tag] if self.reasoning else []
        # The detokenizer must keep these for the parser, even if they are control tokens.
        self.marker_tokens = frozenset(token for token, text in added.items() if any(text in each for each in markers))

        late = self._probe([_QUESTION, _assistant("ANSWER"), {"role": "system", "content": "LATE"}, _QUESTION])
        self._allows_late_system = "LATE" in late.partition("ANSWER")[2]
        twice = self._probe([_QUESTION, _assistant("", _CALL, _CALL), _RESULT, _RESULT])
        self._allows_parallel_calls = twice.count("ARGUMENT") == 2
        prompts = [self._probe([_QUESTION, _assistant(text, _CALL), _RESULT]) for text in ("", "Hm.")]
        self._allows_text_with_calls = len({prompt.partition("RESULT")[2] for prompt in prompts}) == 1
        self._allows_orphan_results = "RESULT" in self._probe([_QUESTION, _assistant("ANSWER"), _RESULT])
        self._levels = self._detect_effort_levels()
        named = {"type": "object", "properties": dict.fromkeys(tool_declarations.KEYWORDS, _SHOWN)}
        self._shows_any_name = self._count_descriptions(named) == len(tool_declarations.KEYWORDS)
        nested = {"type": "object", "properties": {"key": {"anyOf": [_SHOWN]}}}
        self._shows_nesting = bool(self._count_descriptions(nested))
        self._user_turn_rules = {with_tools: self._detect_user_turn_rules(with_tools) for with_tools in (False, True)}

    def render(self, conversation: Conversation, defaults: Mapping[str, Any] = {}) -> tuple[str, OutputSpec]:
        """Return the prompt, and a description of the output that may follow it. Raise TemplateError on failure."""
        text = self._template.render(self._adapt_messages(conversation), **self._variables(conversation, defaults))
        text = text.replace(tool_declarations.SUFFIX, "")
        reasoning, ending, escape = self.reasoning, text.rstrip(), self._template.tokenizer.escape
        opened = reasoning is not None and ending.endswith(reasoning.start_tag + reasoning.label)
        closed = reasoning is not None and ending.endswith(reasoning.end_tag)
        prefix = conversation.content_prefix
        if prefix:
            text += (reasoning.end_tag if reasoning and opened else "") + escape(prefix)
            reasoning, opened = None, False
        elif conversation.reasoning_prefix and reasoning and not closed:
            prefix = conversation.reasoning_prefix
            text += ("" if opened else f"{reasoning.start_tag}{reasoning.label}\n") + escape(prefix)
            opened = True
        spec = OutputSpec(reasoning=reasoning, starts_in_reasoning=opened, reasoning_closed=closed, prefix=prefix)
        return text, self._with_request(spec, conversation)

    def _with_request(self, spec: OutputSpec, conversation: Conversation) -> OutputSpec:
        """Add the tools and the schema that the request allows."""
        return replace(
            spec,
            tool_parser=self.tool_parser if conversation.allowed_tools else None,
            tools=conversation.allowed_tools,
            must_call=conversation.must_call,
            parallel=conversation.parallel,
            schema=conversation.schema,
        )

    def _adapt_messages(self, conversation: Conversation) -> list[Message]:
        """Rewrite whatever this template cannot render."""
        messages = history.sort_tool_results(history.merge_leading_system_messages(conversation.messages))
        if not self._allows_late_system:
            messages = history.fold_late_system_messages(messages)
        if not self._supports_tools:
            messages = history.tools_to_text(messages, conversation.tools, _FALLBACK_PARSER)
        else:
            if not self._allows_orphan_results:
                messages = history.orphan_results_to_text(messages)
            if not self._allows_parallel_calls:
                messages = history.split_parallel_calls(messages)
            if not self._allows_text_with_calls:
                messages = history.move_call_text_to_reasoning(messages)
        needs_user, needs_user_first = self._user_turn_rules[bool(conversation.tools) and self._supports_tools]
        return history.ensure_user_turn(messages, not needs_user_first) if needs_user else messages

    def _variables(self, conversation: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the template's variables.

        The request's own variables override its fields, which override the defaults.
        """
        variables, effort = dict(defaults), conversation.effort
        if conversation.tools and self._supports_tools:
            variables["tools"] = [self._adapt_tool(tool).for_template() for tool in conversation.tools]
        if conversation.schema is not None:
            variables["response_format"] = conversation.schema
        if effort in _LEVELS and self._levels:
            at_least = (level for level in self._levels if _LEVELS.index(level) >= _LEVELS.index(effort))
            variables["reasoning_effort"] = next(at_least, self._levels[-1])
        return with_thinking(
            variables | conversation.variables,
            thinking_setting(conversation.variables),
            False if conversation.content_prefix else None,
            conversation.thinking,
            # Where thinking is off by default, the effort only sets its level.
            effort != "none" if effort and (effort == "none" or conversation.default_thinking is not False) else None,
            True if conversation.reasoning_prefix else None,
            thinking_setting(defaults),
            conversation.default_thinking,
        )

    def _adapt_tool(self, tool: Tool) -> Tool:
        tool = tool if self._shows_nesting else tool_declarations.describe_nesting(tool)
        return tool if self._shows_any_name else tool_declarations.mark_keyword_names(tool)

    def _count_descriptions(self, parameters: Schema) -> int:
        """Count the parameter descriptions that reach the prompt."""
        return self._probe([_QUESTION], tools=[Tool("probe", "A probe.", parameters).for_template()]).count("SHOWN")

    def _detect_reasoning(self) -> ReasoningMarkers | None:
        source, added = self._template.source, self._added
        return next((each for each in _REASONING_MARKERS if each.end_tag in source or each.end_tag in added), None)

    def _detect_user_turn_rules(self, with_tools: bool) -> tuple[bool, bool]:
        """Return whether the template needs a user turn, and whether that turn must come first."""
        turns = [_assistant("", _CALL), _RESULT] if with_tools else [_assistant("ARGUMENT")]
        alone, followed = self._probe([_SYSTEM, *turns]), self._probe([_SYSTEM, *turns, _QUESTION])
        if "ARGUMENT" not in self._probe([_SYSTEM, _QUESTION, *turns]):  # A user's turn would not help.
            return False, False
        return "ARGUMENT" not in alone or "ARGUMENT" not in followed, "ARGUMENT" not in followed

    def _detect_effort_levels(self) -> list[str]:
        """Return the reasoning efforts that the template accepts.

        A level that the template skips between two that it names is left out, since it would get less effort than
        either.
        """
        variables = {level: with_thinking({"reasoning_effort": level}, True) for level in _LEVELS}
        taken = [level for level in _LEVELS if self._probe([_QUESTION], **variables[level])]
        named = [place for place, each in enumerate(taken) if re.search(f"['\"]{each}['\"]", self._template.source)]
        passed_over = set(range(named[0], named[-1])) - set(named) if named else set()
        return [each for place, each in enumerate(taken) if place not in passed_over]

    def _detect_tool_parser(self) -> ToolParser | None:
        """Return the parser that reads back a call as the template writes it, if there is one."""
        text = self._probe([_QUESTION, _assistant("", _CALL), _RESULT])
        if str(_TOOL.description) not in text:
            return None
        turn = text.rpartition("QUESTION")[2].partition("RESULT")[0]
        for parser in (each for each in _TOOL_PARSERS if each.start_tag in turn):
            call = turn if parser.start_tag else "".join(turn.partition("\n\n{")[1:])
            fragments = OutputParser(OutputSpec(tool_parser=parser, tools=(_TOOL,))).finish(call, truncated=False)
            calls = [(name, parse_arguments(arguments)) for name, arguments in tool_calls_in(fragments)]
            if calls == [(_TOOL.name, _ARGUMENTS)]:
                return parser
        return None

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """Render the messages, or return "" if the template refuses them."""
        tools = [_TOOL.for_template()] if _RESULT in messages else None
        try:
            return self._template.render(messages, **{"tools": tools} | variables)
        except TemplateError:
            return ""


def _assistant(content: str, *calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {})
