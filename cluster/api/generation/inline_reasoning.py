"""llama.cpp's `reasoning_format` of `none`, for clients that look for the reasoning's tags in the content."""

from collections.abc import Iterator

from tandem.cluster.text.chat.output_parser import Fragment
from tandem.cluster.text.chat.output_spec import OutputSpec, ReasoningMarkers


class InlineReasoning:
    """Turns parsed reasoning back into content between its tags. Tool calls stay parsed."""

    def __init__(self, tags: ReasoningMarkers, spec: OutputSpec) -> None:
        self._opening, self._closing = tags.inline_tags
        self._is_open = spec.starts_in_reasoning and bool(spec.prefix)  # The client has the start of this thought.

    def push(self, fragments: list[Fragment]) -> Iterator[Fragment]:
        for fragment in fragments:
            if (is_reasoning := fragment.kind == "reasoning") != self._is_open:
                self._is_open = is_reasoning
                yield Fragment("content", self._opening if is_reasoning else self._closing)
            yield Fragment("content", fragment.text) if is_reasoning else fragment

    def finish(self) -> list[Fragment]:
        """Close a thought that the model ended, although no answer followed."""
        was_open, self._is_open = self._is_open, False
        return [Fragment("content", self._closing.rstrip())] * was_open
