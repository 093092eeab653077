"""The answer of POST /v1/responses, and its events."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Delta
from tandem.cluster.api.protocols.blocks_formatter import Block, BlocksShape, Event
from tandem.cluster.api.protocols.encoding import new_id
from tandem.cluster.api.protocols.responses_tools import SEARCH, Callee
from tandem.cluster.text.tool_parsers.json_values import arguments_object

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "arguments": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "arguments": "function_call_arguments"}


class ResponseShape(BlocksShape):
    def __init__(self, settings: dict[str, Any], names: Mapping[str, Callee]) -> None:
        """`settings` are echoed. `names` gives the client's tool behind each name that the model sees."""
        super().__init__()
        self._names = names
        self._numbers = itertools.count()
        self._begun = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **settings,
        }

    def opening(self, generation: Generation) -> bytes:
        return self._spelled({"type": "response.created", "response": self._begun}) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self._spelled({"type": "response.in_progress", "response": self._begun})

    def failure(self, error: ApiError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._spelled({"type": "response.failed", "response": self._begun | failed})

    def _spelled(self, *events: Event) -> bytes:
        return super()._spelled(*(event | {"sequence_number": next(self._numbers)} for event in events))

    def _opened(self, block: Block) -> list[Event]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "arguments":
            return [added | {"item": item}]
        return [added | {"item": item | {"content": []}}, _about(block, "content_part.added", part=_part(block))]

    def _grown(self, block: Block, text: str) -> list[Event]:
        kind = self._tool_type(block)
        name = "custom_tool_call_input" if kind == "custom" else _TEXT_EVENTS[block.kind]
        return [] if kind == SEARCH else [_about(block, f"{name}.delta", delta=text)]

    def _closed(self, block: Block) -> list[Event]:
        item, name = self._item(block), f"{_TEXT_EVENTS[block.kind]}.done"
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if self._tool_type(block) == SEARCH:
            return [done]
        if self._tool_type(block) == "custom":
            return [_about(block, "custom_tool_call_input.done", input=block.text), done]
        if block.kind == "arguments":
            return [_about(block, name, name=item["name"], arguments=block.text), done]
        return [_about(block, name, text=block.text), _about(block, "content_part.done", part=_part(block)), done]

    def _answer(self, last: Delta, generation: Generation) -> dict[str, Any]:
        usage, cut_short = generation.usage(), last.finish == "length"
        return self._begun | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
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

    def _ended(self, answer: dict[str, Any]) -> list[Event]:
        return [{"type": f"response.{answer['status']}", "response": answer}]

    def _item(self, block: Block) -> dict[str, Any]:
        cut_short = block is self._blocks[-1] and self._last is not None and self._last.finish == "length"
        item: dict[str, Any] = {"id": _item_id(block), "status": "incomplete" if cut_short else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        callee, kind = self._names.get(block.name), self._tool_type(block)
        item["call_id"] = f"call_{block.id}"
        if kind == SEARCH:
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments_object(block.text)}
        item["name"] = callee.name if callee else block.name
        if callee and callee.namespace:
            item["namespace"] = callee.namespace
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


def _about(block: Block, event: str, /, **fields: Any) -> Event:
    fields |= {} if block.kind == "arguments" else {"content_index": 0}
    fields |= {"logprobs": []} if event.startswith("output_text") else {}
    return {"type": f"response.{event}", "item_id": _item_id(block), "output_index": block.index, **fields}
