"""Rewrites a conversation into what a template can render. No rewrite looks ahead, so prefixes stay cached."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.json_style import TaggedJson

Message = dict[str, Any]  # as templates take it: `content` is a string, and a call's arguments are a mapping

_NEUTRAL_TURN = {"role": "user", "content": "Continue."}
_RESULT_TAG = "<tool_response>"


def call_entry(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_one_opening_system_message(messages: list[Message]) -> list[Message]:
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    return [{"role": "system", "content": _paragraphs(*(m["content"] for m in opening))}, *messages[len(opening) :]]


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only their order ties results to calls."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return ordered


def without_late_system_messages(messages: list[Message]) -> list[Message]:
    """Where it can, such a message joins the one before: a new user turn makes templates drop earlier reasoning."""
    kept = messages[:1]
    for late, run in itertools.groupby(messages[1:], lambda message: message["role"] == "system"):
        if not late:
            kept += run
            continue
        texts = [message["content"] for message in run]
        if kept[-1]["role"] == "assistant":
            kept.append({"role": "user", "content": _paragraphs(*texts)})
        else:
            kept[-1] = kept[-1] | {"content": _paragraphs(kept[-1]["content"], *texts)}
    return kept


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    kept: list[Message] = []
    unmade: list[Message] = []  # last first
    for message in messages:
        if message["role"] != "tool":
            kept += reversed(unmade)
            calls = message.get("tool_calls", [])
            unmade = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
            message = message | {"tool_calls": calls[:1]} if calls else message
        elif unmade and kept[-1]["role"] == "tool":
            kept.append(unmade.pop())
        kept.append(message)
    return kept + unmade[::-1]


def with_remarks_as_reasoning(messages: list[Message]) -> list[Message]:
    """For a template that ends the model's turn if it said anything beside its calls."""
    return [
        message
        | {"content": "", "reasoning_content": _paragraphs(message.get("reasoning_content"), message["content"])}
        if message.get("tool_calls")
        else message
        for message in messages
    ]


def with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """For a template that drops a result unless it follows a call. Compacting a history may remove the call."""
    kept: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        these, follow_call = list(run), kept and kept[-1].get("tool_calls")
        kept += [_results_as_text(these)] if are_results and not follow_call else these
    return kept


def with_opening_user_turn(messages: list[Message], only_if_none: bool) -> list[Message]:
    """For a template that demands a user's turn, anywhere or first. Compacting a history may leave none."""
    at = int(messages[0]["role"] == "system")
    if only_if_none:
        present = any(each["role"] == "user" and not each["content"].startswith(_RESULT_TAG) for each in messages)
    else:
        present = at < len(messages) and messages[at]["role"] == "user"
    return messages if present else [*messages[:at], _NEUTRAL_TURN, *messages[at:]]


def with_tools_as_text(messages: list[Message], tools: Sequence[Tool], syntax: TaggedJson) -> list[Message]:
    """For a template that knows no tools, or writes calls in a way that is not read here."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            plain.append(_results_as_text(run))
            continue
        for message in run:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = "\n".join(syntax.write(each["name"], _json(each["arguments"])) for each in functions)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": _paragraphs(message["content"], calls)})
    if not tools:
        return plain
    listing = "\n".join(_json(tool.for_template()["function"]) for tool in tools)
    example = syntax.write("TOOL", '{"PARAMETER": "VALUE"}')
    guide = f"You can call these tools:\n{listing}\n\nTo call one, write this and wait for its response:\n{example}"
    at = int(plain[0]["role"] == "system")
    return with_one_opening_system_message([*plain[:at], {"role": "system", "content": guide}, *plain[at:]])


def _results_as_text(results: Iterable[Message]) -> Message:
    return {
        "role": "user",
        "content": "\n".join(f"{_RESULT_TAG}\n{each['content']}\n</tool_response>" for each in results),
    }


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
