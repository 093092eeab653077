"""Text to token ids, and back."""

import codecs
import itertools
import re
import secrets
import threading
from collections.abc import Iterable
from contextlib import nullcontext

from tokenizers import normalizers

from tandem.cluster.text.tokenizer.gguf_vocabulary import gguf_vocabulary
from tandem.cluster.text.tokenizer.hf_vocabulary import folder_vocabulary
from tandem.cluster.text.tokenizer.vocabulary import END_MARKERS, Vocabulary
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

# Put inside a control token's spelling this stops the match, and it is dropped after matching.
# It is a random run of Unicode noncharacters, so no user's text holds it.
_BREAK = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))
_LONG_TEXT, _ONE_AT_A_TIME = 2**20, threading.Lock()  # Encoding takes some 80 bytes of memory a character.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000)]))  # that UTF-8 has
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._encoder = vocabulary, vocabulary.encoder
        added = self._encoder.get_added_tokens_decoder()
        control = {index: token.content for index, token in added.items() if token.special}

        self.size = len(vocabulary.pieces)
        self.named_tokens = vocabulary.named
        self.added_tokens = frozenset(added)
        markers = {index for index, token in added.items() if token.content in END_MARKERS}
        self.stop_tokens = frozenset(index for index in vocabulary.ends | markers if 0 <= index < self.size)

        self._control = frozenset(control)
        self._visible: dict[frozenset[int], list[bytes]] = {}
        self._control_starts = _first_characters(control.values())
        own = [self._encoder.normalizer] if self._encoder.normalizer is not None else []
        self._encoder.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])

    def encode(self, text: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS where the model wants it; `parse_special` reads control tokens' spellings as those."""
        text = _SURROGATE.sub("\ufffd", text if parse_special else self.quote(text))  # JSON can carry half an emoji.
        with _ONE_AT_A_TIME if len(text) > _LONG_TEXT else nullcontext():
            # Unlike `encode`, the batch call lets other threads run.
            tokens: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._vocabulary.before + tokens + self._vocabulary.after if add_special else tokens

    def quote(self, text: str) -> str:
        """Marks control tokens spelled in `text`, so that `encode` takes them as plain text wherever they end up."""
        return self._control_starts.sub(rf"\g<0>{_BREAK}", text)

    def decode(self, tokens: Iterable[int], *, keep_special: bool = False) -> str:
        stream = self.stream(keep_special=keep_special)
        return stream.push(tokens) + stream.finish()

    def token_bytes(self, token: int) -> bytes:
        """Empty for the padding rows that embeddings often have beyond the vocabulary."""
        return self._vocabulary.pieces[token] if 0 <= token < self.size else b""

    def visible_pieces(self, shown: frozenset[int] = frozenset()) -> list[bytes]:
        """What each token adds to a text. Control tokens add nothing, but for those `shown`."""
        if shown not in self._visible:
            pieces = list(self._vocabulary.pieces)
            for token in self._control - shown:
                pieces[token] = b""
            self._visible[shown] = pieces
        return self._visible[shown]

    def stream(
        self, *, keep_special: bool = False, continues: bool = False, shown: frozenset[int] = frozenset()
    ) -> "TextStream":
        """`continues` says that the text follows a prompt, so a leading space is its own."""
        pieces = self._vocabulary.pieces if keep_special else self.visible_pieces(shown)
        return TextStream(pieces, strip_space=self._vocabulary.prefixes_space and not continues)


class TextStream:
    """Decodes tokens as they come, holding back the bytes of an unfinished character."""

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
    """Some damage shows only in use, so it is tried here rather than on a request."""
    try:
        is_gguf = checkpoint.container == "gguf"
        tokenizer = Tokenizer(gguf_vocabulary(checkpoint) if is_gguf else folder_vocabulary(checkpoint.path))
        tokenizer.encode(_EVERY_BYTE, add_special=True)
        return tokenizer
    except (CheckpointError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The tokenizers package raises bare Exceptions, and a panic is not even that.
        raise CheckpointError(f"{checkpoint.path}: its tokenizer cannot be used: {error}") from error


def check_same_vocabulary(target: Tokenizer, draft: Tokenizer) -> None:
    """Ordinary tokens must agree. Added ones and padding may differ, as they do between one family's releases."""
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
    """Matches the first character of each spelling. Grouping by the first two keeps a thousand of them quick."""
    branches = []
    for start, group in itertools.groupby(sorted(spellings), key=lambda spelling: spelling[:2]):
        rests = "|".join(re.escape(spelling[2:]) for spelling in group)
        branches.append(f"{re.escape(start[0])}(?={re.escape(start[1:])}(?:{rests}))")
    return re.compile("|".join(branches) or "(?!)")
