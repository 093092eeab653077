"""The response and the stream events of POST /v1/responses."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.protocols.formatting import Block, BlocksFormatter, Event, new_id
from tandem.cluster.api.protocols.responses_tools import SEARCH, ClientTool
from tandem.cluster.text.tool_parsers.json_values import parse_arguments

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "arguments": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "arguments": "function_call_arguments"}


class ResponsesApiFormatter(BlocksFormatter):
    def __init__(self, settings: dict[str, Any], names: Mapping[str, ClientTool]) -> None:
        """The response echoes `settings`. `names` maps each name that the model sees to the client's tool."""
        super().__init__()
        self.id = new_id("resp_")
        self._names = names
        self._sequence_numbers = itertools.count()
        self._in_progress = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **settings,
        }

    def stream_start(self, generation: Generation) -> bytes:
        return self._encode({"type": "response.created", "response": self._in_progress}) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Return a real event, because Codex's idle timeout ignores comments."""
        return self._encode({"type": "response.in_progress", "response": self._in_progress})

    def stream_error(self, error: ApiError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._encode({"type": "response.failed", "response": self._in_progress | failed})

    def _encode(self, *events: Event) -> bytes:
        return super()._encode(*(event | {"sequence_number": next(self._sequence_numbers)} for event in events))

    def _start_events(self, block: Block) -> list[Event]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "arguments":
            return [added | {"item": item}]
        return [added | {"item": item | {"content": []}}, _item_event(block, "content_part.added", part=_part(block))]

    def _delta_events(self, block: Block, text: str) -> list[Event]:
        kind = self._tool_type(block)
        name = "custom_tool_call_input" if kind == "custom" else _TEXT_EVENTS[block.kind]
        return [] if kind == SEARCH else [_item_event(block, f"{name}.delta", delta=text)]

    def _stop_events(self, block: Block) -> list[Event]:
        item, name = self._item(block), f"{_TEXT_EVENTS[block.kind]}.done"
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if self._tool_type(block) == SEARCH:
            return [done]
        if self._tool_type(block) == "custom":
            return [_item_event(block, "custom_tool_call_input.done", input=block.text), done]
        if block.kind == "arguments":
            return [_item_event(block, name, name=item["name"], arguments=block.text), done]
        part_done = _item_event(block, "content_part.done", part=_part(block))
        return [_item_event(block, name, text=block.text), part_done, done]

    def _response(self, last: Delta, generation: Generation) -> dict[str, Any]:
        usage, truncated = generation.usage(), last.finish == "length"
        return self._in_progress | {
            "status": "incomplete" if truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
            "timings": generation.timings(),
        }

    def _final_events(self, response: dict[str, Any]) -> list[Event]:
        return [{"type": f"response.{response['status']}", "response": response}]

    def _item(self, block: Block) -> dict[str, Any]:
        truncated = block is self._blocks[-1] and self._last is not None and self._last.finish == "length"
        item: dict[str, Any] = {"id": _item_id(block), "status": "incomplete" if truncated else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        entry, kind = self._names.get(block.name), self._tool_type(block)
        item["call_id"] = f"call_{block.id}"
        if kind == SEARCH:
            return item | {"type": "tool_search_call", "execution": "client", "arguments": parse_arguments(block.text)}
        item["name"] = entry.name if entry else block.name
        if entry and entry.namespace:
            item["namespace"] = entry.namespace
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": block.text}
        return item | {"type": "function_call", "arguments": block.text}

    def _tool_type(self, block: Block) -> str:
        return self._names[block.name].type if block.name in self._names else "function"


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _part(block: Block) -> dict[str, Any]:
    part = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part


def _item_event(block: Block, event: str, /, **fields: Any) -> Event:
    fields |= {} if block.kind == "arguments" else {"content_index": 0}
    fields |= {"logprobs": []} if event.startswith("output_text") else {}
    return {"type": f"response.{event}", "item_id": _item_id(block), "output_index": block.index, **fields}
