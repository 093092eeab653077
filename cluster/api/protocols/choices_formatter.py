"""The response format that completions and chat completions share: a list of choices, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from typing import Any

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.protocols.encoding import encode, new_id


class ChoicesFormatter(ABC):
    """A `ResponseFormatter` for OpenAI's choices. It encodes the constant start of a chunk only once."""

    def __init__(self, id_prefix: str, kind: str, model: str, fields: GenerationFields) -> None:
        self._envelope = {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}
        self._with_usage = fields.stream_options.include_usage
        usage = {"usage": None} if self._with_usage else {}
        self._chunk_start = b'data: %b,"choices":[' % encode(self._envelope | usage)[:-1]

    @abstractmethod
    def choice(self, delta: Delta) -> dict[str, Any]:
        """Return the entry of `choices` for a delta."""

    def full_response(self, choices: list[Delta], generation: Generation) -> dict[str, Any]:
        totals = {"usage": generation.usage(), "timings": generation.timings()}
        return self._envelope | {"choices": list(map(self.choice, choices))} | totals

    def stream_start(self, generation: Generation) -> bytes:
        return b""

    def stream_chunks(self, deltas: list[Delta]) -> bytes:
        return b"".join([b"%b%b]}\n\n" % (self._chunk_start, encode(self.choice(delta))) for delta in deltas])

    def keep_alive(self) -> bytes:
        return b":\n\n"

    def stream_end(self, deltas: list[Delta], generation: Generation) -> bytes:
        chunks = self.stream_chunks(deltas)
        if self._with_usage:
            chunks += b"data: %b\n\n" % encode(self._envelope | {"choices": [], "usage": generation.usage()})
        return b'%b,"timings":%b}\n\ndata: [DONE]\n\n' % (chunks.removesuffix(b"}\n\n"), encode(generation.timings()))

    def stream_error(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error.body)
