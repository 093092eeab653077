"""Encodes text to token ids, and decodes them."""

import codecs
import itertools
import re
import secrets
import threading
from collections.abc import Iterable
from contextlib import nullcontext

from tokenizers import normalizers

from tandem.cluster.text.tokenizer.gguf_vocabulary import gguf_vocabulary
from tandem.cluster.text.tokenizer.hf_vocabulary import hf_vocabulary
from tandem.cluster.text.tokenizer.vocabulary import END_MARKERS, Vocabulary
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

# Inside a control token's text, this keeps the token from matching. The normalizer then removes it.
# It is a random run of Unicode noncharacters, so no user's text holds it.
_ESCAPE = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))
# Long texts are encoded one at a time, because encoding takes about 80 bytes of memory for each character.
_LONG_TEXT, _LONG_TEXT_LOCK = 2**20, threading.Lock()
# The UTF-8 encoding of this text contains every byte that UTF-8 uses.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000)]))
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A model's tokenizer. Threads may share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._encoder = vocabulary, vocabulary.encoder
        added = self._encoder.get_added_tokens_decoder()
        control = {index: token.content for index, token in added.items() if token.special}

        self.size = len(vocabulary.pieces)
        self.named_tokens = vocabulary.named_tokens
        self.special_ids = vocabulary.prefix_ids, vocabulary.suffix_ids  # `add_special` puts these around a text.
        self.added_tokens = frozenset(added)
        markers = {token.content: index for index, token in added.items() if token.content in END_MARKERS}
        stops = vocabulary.eos_ids | set(markers.values())
        if markers.keys() >= {"<|end|>", "<|return|>", "<|call|>"}:  # In Harmony, the first only ends a message.
            stops.remove(markers["<|end|>"])
        self.stop_tokens = frozenset(index for index in stops if 0 <= index < self.size)

        self._control = frozenset(control)
        self._visible: dict[frozenset[int], list[bytes]] = {}
        self._control_starts = _first_characters(control.values())
        own = [self._encoder.normalizer] if self._encoder.normalizer is not None else []
        self._encoder.normalizer = normalizers.Sequence([normalizers.Replace(_ESCAPE, ""), *own])

    def encode(self, text: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """Encode text.

        `add_special` adds BOS and EOS where the model wants them, and `parse_special` matches control tokens.
        """
        text = _SURROGATE.sub("\ufffd", text if parse_special else self.escape(text))  # JSON allows lone surrogates.
        with _LONG_TEXT_LOCK if len(text) > _LONG_TEXT else nullcontext():
            # Unlike `encode`, the batch call lets other threads run.
            tokens: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._vocabulary.prefix_ids + tokens + self._vocabulary.suffix_ids if add_special else tokens

    def escape(self, text: str) -> str:
        """Mark the control tokens in `text`, so that `encode` treats them as plain text wherever they end up."""
        return self._control_starts.sub(rf"\g<0>{_ESCAPE}", text)

    def unescape(self, text: str) -> str:
        return text.replace(_ESCAPE, "")

    def decode(self, tokens: Iterable[int], *, keep_special: bool = False) -> str:
        detokenizer = self.detokenizer(keep_special=keep_special)
        return detokenizer.push(tokens) + detokenizer.finish()

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes.

        They are empty for the padding rows that an embedding may have beyond the vocabulary.
        """
        return self._vocabulary.pieces[token] if 0 <= token < self.size else b""

    def visible_pieces(self, shown: frozenset[int] = frozenset()) -> list[bytes]:
        """Return the bytes that each token adds to the output. Control tokens add none, unless they are in `shown`."""
        if shown not in self._visible:
            pieces = list(self._vocabulary.pieces)
            for token in self._control - shown:
                pieces[token] = b""
            self._visible[shown] = pieces
        return self._visible[shown]

    def detokenizer(
        self, *, keep_special: bool = False, continues_prompt: bool = False, shown: frozenset[int] = frozenset()
    ) -> "IncrementalDetokenizer":
        """Start decoding a stream. Text that `continues_prompt` keeps its leading space."""
        pieces = self._vocabulary.pieces if keep_special else self.visible_pieces(shown)
        return IncrementalDetokenizer(pieces, strip_space=self._vocabulary.add_space_prefix and not continues_prompt)


class IncrementalDetokenizer:
    """Decodes tokens as they arrive. It holds back the bytes of an incomplete character."""

    def __init__(self, pieces: list[bytes], strip_space: bool) -> None:
        self._pieces, self._strip_space, self._held = pieces, strip_space, b""

    def push(self, tokens: Iterable[int]) -> str:
        pieces, size = self._pieces, len(self._pieces)
        data = self._held + b"".join([pieces[token] for token in tokens if 0 <= token < size])
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def finish(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Load a checkpoint's tokenizer and try it once, because some damage shows only in use."""
    try:
        is_gguf = checkpoint.container == "gguf"
        tokenizer = Tokenizer(gguf_vocabulary(checkpoint) if is_gguf else hf_vocabulary(checkpoint))
        tokenizer.encode(_EVERY_BYTE, add_special=True)
        return tokenizer
    except (CheckpointError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The tokenizers package raises bare Exceptions, and BaseException for a panic.
        raise CheckpointError(f"{checkpoint.path}: its tokenizer cannot be used: {error}") from error


def check_same_vocabulary(target: Tokenizer, draft: Tokenizer) -> None:
    """Raise CheckpointError unless the ordinary tokens agree. Added tokens and padding differ even within a family."""
    for token in range(max(target.size, draft.size)):
        ours, theirs = target.token_bytes(token), draft.token_bytes(token)
        if ours != theirs and any(
            each.token_bytes(token) and token not in each.added_tokens for each in (target, draft)
        ):
            raise CheckpointError(
                f"the draft model's vocabulary ({draft.size:,} tokens) is not the target's ({target.size:,}): token "
                f"{token} is {theirs.decode(errors='replace')!r} in the draft model and "
                f"{ours.decode(errors='replace')!r} in the target. Choose a draft model of the same family"
            )


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the first character of each spelling. Grouping by two characters keeps a thousand fast."""
    branches = []
    for start, group in itertools.groupby(sorted(spellings), key=lambda spelling: spelling[:2]):
        rests = "|".join(re.escape(spelling[2:]) for spelling in group)
        branches.append(f"{re.escape(start[0])}(?={re.escape(start[1:])}(?:{rests}))")
    return re.compile("|".join(branches) or "(?!)")
