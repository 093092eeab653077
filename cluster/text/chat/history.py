"""Rewrites a conversation's messages into a form that its template can render.

No rewrite depends on later messages, so earlier turns still hit the prefix cache.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.json_style import HermesToolParser
from tandem.cluster.text.tool_parsers.json_values import parse_arguments

Message = dict[str, Any]  # In a template's message, `content` is a string and a call's arguments are a mapping.

_NEUTRAL_TURN = {"role": "user", "content": "Continue."}
_RESULT_TAG = "<tool_response>"


def tool_call_entry(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Return an entry of a message's `tool_calls`. Arguments in a string are parsed, since templates take a mapping."""
    arguments = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def merge_leading_system_messages(messages: list[Message]) -> list[Message]:
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    return [{"role": "system", "content": _paragraphs(*(m["content"] for m in opening))}, *messages[len(opening) :]]


def sort_tool_results(messages: list[Message]) -> list[Message]:
    """Put results in the order of their calls. Most templates show no ids, so only the order links the two."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return ordered


def fold_late_system_messages(messages: list[Message]) -> list[Message]:
    """Append each later system message to the message before it, or make it a user turn after an assistant's.

    Appending is preferred, because a new user turn makes templates drop earlier reasoning.
    """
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


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call an assistant turn of its own, followed by its result."""
    kept: list[Message] = []
    pending: list[Message] = []  # The next call is at the end.
    for message in messages:
        if message["role"] != "tool":
            kept += reversed(pending)
            calls = message.get("tool_calls", [])
            pending = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
            message = message | {"tool_calls": calls[:1]} if calls else message
        elif pending and kept[-1]["role"] == "tool":
            kept.append(pending.pop())
        kept.append(message)
    return kept + pending[::-1]


def move_call_text_to_reasoning(messages: list[Message]) -> list[Message]:
    """Move the content beside calls into the reasoning, for a template that would end the model's turn after it."""
    return [
        message
        | {"content": "", "reasoning_content": _paragraphs(message.get("reasoning_content"), message["content"])}
        if message.get("tool_calls")
        else message
        for message in messages
    ]


def orphan_results_to_text(messages: list[Message]) -> list[Message]:
    """Turn results that follow no call into user text, for a template that drops them.

    A client that compacts its history may remove a call and keep the result.
    """
    kept: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        these, follow_call = list(run), kept and kept[-1].get("tool_calls")
        kept += [_results_message(these)] if are_results and not follow_call else these
    return kept


def ensure_user_turn(messages: list[Message], only_if_none: bool) -> list[Message]:
    """Insert a user turn for a template that needs one, first or anywhere. A compacted history may have none."""
    at = int(messages[0]["role"] == "system")
    if only_if_none:
        present = any(each["role"] == "user" and not each["content"].startswith(_RESULT_TAG) for each in messages)
    else:
        present = at < len(messages) and messages[at]["role"] == "user"
    return messages if present else [*messages[:at], _NEUTRAL_TURN, *messages[at:]]


def tools_to_text(messages: list[Message], tools: Sequence[Tool], parser: HermesToolParser) -> list[Message]:
    """Write tools, calls and results as plain text, for a template without tools or with an unknown markup."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            plain.append(_results_message(run))
            continue
        for message in run:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = "\n".join(parser.write(each["name"], _json(each["arguments"])) for each in functions)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": _paragraphs(message["content"], calls)})
    if not tools:
        return plain
    listing = "\n".join(_json(tool.for_template()["function"]) for tool in tools)
    example = parser.write("TOOL", '{"PARAMETER": "VALUE"}')
    guide = f"You can call these tools:\n{listing}\n\nTo call one, write this and wait for its response:\n{example}"
    at = int(plain[0]["role"] == "system")
    return merge_leading_system_messages([*plain[:at], {"role": "system", "content": guide}, *plain[at:]])


def _results_message(results: Iterable[Message]) -> Message:
    tagged = (f"{_RESULT_TAG}\n{each['content']}\n</tool_response>" for each in results)
    return {"role": "user", "content": "\n".join(tagged)}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
