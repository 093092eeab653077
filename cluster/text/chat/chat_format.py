"""How a model converses. It is found by trying its template, so a fine-tune or a new release needs no entry here."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tandem.cluster.text.chat import history
from tandem.cluster.text.chat import tool_declarations as declarations
from tandem.cluster.text.chat.history import Message
from tandem.cluster.text.chat.output_parser import ReplyParser, calls_in
from tandem.cluster.text.chat.output_spec import Reasoning, ReplyForm
from tandem.cluster.text.chat.template import ChatTemplate, TemplateError
from tandem.cluster.text.chat.thinking import thinking_setting, with_switch
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.base import CallSyntax, Tool
from tandem.cluster.text.tool_parsers.gemma4 import GemmaCalls
from tandem.cluster.text.tool_parsers.json_style import BareJson, TaggedJson
from tandem.cluster.text.tool_parsers.json_values import arguments_object
from tandem.cluster.text.tool_parsers.xml_style import DeepSeekXml, QwenXml

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
_STAND_IN = TaggedJson()
_SYNTAXES = (_STAND_IN, QwenXml(), DeepSeekXml(), GemmaCalls(), BareJson())
_REASONINGS = (Reasoning("<|channel>", "<channel|>", "thought"), Reasoning("<think>", "</think>"))

_TOOL = Tool("probe", "A probe.", {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}})
_ARGUMENTS = {"key": "ARGUMENT"}
_SYSTEM = {"role": "system", "content": "SYSTEM"}
_QUESTION = {"role": "user", "content": "QUESTION"}
_SHOWN = {"type": "string", "description": "SHOWN"}
_CALL = history.call_entry("call00001", _TOOL.name, _ARGUMENTS)
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "RESULT"}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What every chat route translates its request to."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()  # shown to the model
    callable: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None
    thinks: bool | None = None  # None leaves it to the effort, then to the server's default
    thinks_by_default: bool | None = None  # where the server has no default; None leaves it to the template
    effort: Effort | None = None
    reply_start: str = ""  # the model goes on from here
    reasoning_start: str = ""  # or from here, in its reasoning
    variables: dict[str, Any] = field(default_factory=dict)


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        tokenizer = template.tokenizer
        added = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in tokenizer.added_tokens}
        self.reasoning = next(
            (each for each in _REASONINGS if each.closer in template.source or each.closer in added.values()), None
        )
        own = self._own_syntax()
        self.syntax, self._knows_tools = own or _STAND_IN, own is not None

        markers = [self.syntax.opener, self.syntax.closer, *self.syntax.inner_markers]
        markers += [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        # The parser must see these, even where the vocabulary calls them control tokens.
        self.marker_tokens = frozenset(token for token, text in added.items() if any(text in each for each in markers))

        late = self._try([_QUESTION, _says("ANSWER"), {"role": "system", "content": "LATE"}, _QUESTION])
        self._takes_late_system = "LATE" in late.partition("ANSWER")[2]
        self._takes_parallel_calls = bool(self._try([_QUESTION, _says("", _CALL, _CALL), _RESULT, _RESULT]))
        endings = {self._try([_QUESTION, _says(text, _CALL), _RESULT]).partition("RESULT")[2] for text in ("", "Hm.")}
        self._takes_remarks = len(endings) == 1
        self._takes_stray_results = "RESULT" in self._try([_QUESTION, _says("ANSWER"), _RESULT])
        self._levels = self._own_levels()
        named = {"type": "object", "properties": dict.fromkeys(declarations.KEYWORDS, _SHOWN)}
        self._shows_any_name = self._shown(named) == len(declarations.KEYWORDS)
        self._shows_nesting = bool(self._shown({"type": "object", "properties": {"key": {"anyOf": [_SHOWN]}}}))
        self._opening_faults = {with_tools: self._faults_of_opening(with_tools) for with_tools in (False, True)}

    def prompt(self, conversation: Conversation, defaults: Mapping[str, Any] = {}) -> tuple[str, ReplyForm]:
        """Raises TemplateError."""
        text = self._template.render(self._adapted(conversation), **self._variables(conversation, defaults))
        text = text.replace(declarations.SUFFIX, "")
        reasoning, ending, quote = self.reasoning, text.rstrip(), self._template.tokenizer.quote
        opened = reasoning is not None and ending.endswith(reasoning.opener + reasoning.label)
        closed = reasoning is not None and ending.endswith(reasoning.closer)
        continued = conversation.reply_start
        if continued:
            text += (reasoning.closer if reasoning and opened else "") + quote(continued)
            reasoning, opened = None, False
        elif conversation.reasoning_start and reasoning and not closed:
            continued = conversation.reasoning_start
            text += ("" if opened else f"{reasoning.opener}{reasoning.label}\n") + quote(continued)
            opened = True
        return text, ReplyForm(
            reasoning=reasoning,
            begins_reasoning=opened,
            reasoning_closed=closed,
            continued=continued,
            syntax=self.syntax if conversation.callable else None,
            tools=conversation.callable,
            must_call=conversation.must_call,
            parallel=conversation.parallel,
            schema=conversation.schema,
        )

    def _adapted(self, conversation: Conversation) -> list[Message]:
        messages = history.with_results_in_order(history.with_one_opening_system_message(conversation.messages))
        if not self._takes_late_system:
            messages = history.without_late_system_messages(messages)
        if not self._knows_tools:
            messages = history.with_tools_as_text(messages, conversation.tools, _STAND_IN)
        else:
            if not self._takes_stray_results:
                messages = history.with_stray_results_as_text(messages)
            if not self._takes_parallel_calls:
                messages = history.with_one_call_a_turn(messages)
            if not self._takes_remarks:
                messages = history.with_remarks_as_reasoning(messages)
        needs_user, needs_user_first = self._opening_faults[bool(conversation.tools) and self._knows_tools]
        return history.with_opening_user_turn(messages, not needs_user_first) if needs_user else messages

    def _variables(self, conversation: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """What the request says beats the server's defaults, and its own variables beat its other fields."""
        variables, effort = dict(defaults), conversation.effort
        if conversation.tools and self._knows_tools:
            variables["tools"] = [self._declared(tool).for_template() for tool in conversation.tools]
        if conversation.schema is not None:
            variables["response_format"] = conversation.schema
        if effort in _LEVELS and self._levels:
            at_least = (level for level in self._levels if _LEVELS.index(level) >= _LEVELS.index(effort))
            variables["reasoning_effort"] = next(at_least, self._levels[-1])
        return with_switch(
            variables | conversation.variables,
            thinking_setting(conversation.variables),
            False if conversation.reply_start else None,
            conversation.thinks,
            # Where thinking is off by default, the effort only sets its level.
            effort != "none" if effort and (effort == "none" or conversation.thinks_by_default is not False) else None,
            True if conversation.reasoning_start else None,
            thinking_setting(defaults),
            conversation.thinks_by_default,
        )

    def _declared(self, tool: Tool) -> Tool:
        tool = tool if self._shows_nesting else declarations.with_nesting_described(tool)
        return tool if self._shows_any_name else declarations.with_names_marked(tool)

    def _shown(self, parameters: Schema) -> int:
        """Counts the parameters' descriptions that reach the prompt."""
        return self._try([_QUESTION], tools=[Tool("probe", "A probe.", parameters).for_template()]).count("SHOWN")

    def _faults_of_opening(self, with_tools: bool) -> tuple[bool, bool]:
        """Whether the template needs a user's turn, and whether it needs that turn first."""
        turns = [_says("", _CALL), _RESULT] if with_tools else [_says("ARGUMENT")]
        alone, followed = self._try([_SYSTEM, *turns]), self._try([_SYSTEM, *turns, _QUESTION])
        if "ARGUMENT" not in self._try([_SYSTEM, _QUESTION, *turns]):  # A user's turn would not help.
            return False, False
        return "ARGUMENT" not in alone or "ARGUMENT" not in followed, "ARGUMENT" not in followed

    def _own_levels(self) -> list[str]:
        """Between two levels that a template names, one that it passes over would get less effort than either."""
        taken = [each for each in _LEVELS if self._try([_QUESTION], **with_switch({"reasoning_effort": each}, True))]
        named = [place for place, each in enumerate(taken) if re.search(f"['\"]{each}['\"]", self._template.source)]
        passed_over = set(range(named[0], named[-1])) - set(named) if named else set()
        return [each for place, each in enumerate(taken) if place not in passed_over]

    def _own_syntax(self) -> CallSyntax | None:
        """The one that reads back a call as the template writes it."""
        text = self._try([_QUESTION, _says("", _CALL), _RESULT])
        if str(_TOOL.description) not in text:
            return None
        turn = text.rpartition("QUESTION")[2].partition("RESULT")[0]
        for syntax in (each for each in _SYNTAXES if each.opener in turn):
            call = turn if syntax.opener else "".join(turn.partition("\n\n{")[1:])
            pieces = ReplyParser(ReplyForm(syntax=syntax, tools=(_TOOL,))).finish(call, cut_short=False)
            if [(name, arguments_object(given)) for name, given in calls_in(pieces)] == [(_TOOL.name, _ARGUMENTS)]:
                return syntax
        return None

    def _try(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        tools = [_TOOL.for_template()] if _RESULT in messages else None
        try:
            return self._template.render(messages, **{"tools": tools} | variables)
        except TemplateError:
            return ""


@functools.lru_cache(maxsize=1)
def dialect_of(template: ChatTemplate) -> Dialect:
    return Dialect(template)


def _says(content: str, *calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {})
