"""What the front end knows about a model, apart from where it runs."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem.cluster.images.processor import ImageProcessor
from tandem.cluster.text.chat.chat_format import ChatFormat
from tandem.cluster.text.chat.dialects import chat_format_for
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.workers.protocol.messages import GrammarVocab


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """A model's name, text handling and request defaults. An engine restart changes none of them."""

    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int  # The embedding has this many rows, which may differ from the tokenizer's size.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # These fill the fields that a request leaves out.
    images: ImageProcessor | None = None  # It is used only while the plan has the vision tower.
    created: int = field(default_factory=lambda: int(time.time()))

    @functools.cached_property
    def chat_format(self) -> ChatFormat | None:
        return chat_format_for(self.template) if self.template else None

    @property
    def marker_tokens(self) -> frozenset[int]:
        """The added tokens that spell the tags of reasoning and tool calls."""
        return self.chat_format.marker_tokens if self.chat_format else frozenset()

    def grammar_vocab(self) -> GrammarVocab:
        tokenizer = self.tokenizer
        added = {token: tokenizer.token_bytes(token) for token in tokenizer.added_tokens}
        return GrammarVocab(tokenizer.visible_pieces(self.marker_tokens), sorted(tokenizer.stop_tokens), added)
