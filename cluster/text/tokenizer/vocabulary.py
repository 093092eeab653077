"""What a tokenizer is made from, whichever kind of file described it."""

import re
from dataclasses import dataclass

import tokenizers

SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space

# Files name one end token, and often not the one that ends a turn. These count unless they are ordinary text.
END_MARKERS = {
    "</s>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 waits for its tools' results within its turn.
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}

# Byte-level BPE spells visible bytes as themselves, and the others, in order, from U+0100.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_FROM_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_HIDDEN_BYTES)}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    encoder: tokenizers.Tokenizer  # its added tokens are matched whole; the special ones are control tokens
    pieces: list[bytes]  # by id; empty for padding
    before: list[int]  # what `add_special` puts around a text
    after: list[int]
    ends: set[int]  # the tokens that the files say end generation
    named: dict[str, str]  # for chat templates: bos_token, eos_token and the like
    prefixes_space: bool  # encoding puts a space before the text, so decoding takes it off


def byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_FROM_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # appended to the vocabulary as plain text
        return token.encode()


def sentence_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE_MARK, " ").encode()
