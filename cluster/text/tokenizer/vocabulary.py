"""The data that a tokenizer is built from, in the same form for every file format."""

import re
from dataclasses import dataclass

import tokenizers

SPACE_MARK = "\u2581"  # SentencePiece writes a space as this character.

# Files name one EOS token, often not the one that ends a turn. So these also stop generation, if they are added tokens.
END_MARKERS = {
    "</s>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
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
    encoder: tokenizers.Tokenizer  # Its added tokens are matched whole. The special ones are the control tokens.
    pieces: list[bytes]  # These are each token's bytes. They are empty for padding.
    prefix_ids: list[int]  # `add_special` puts these ids and `suffix_ids` around a text.
    suffix_ids: list[int]
    eos_ids: set[int]  # The model's files say that these tokens end generation.
    named_tokens: dict[str, str]  # Chat templates read these, as `bos_token`, `eos_token` and so on.
    add_space_prefix: bool  # Encoding puts a space before the text, and decoding removes it.


def byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_FROM_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # The token was added to the vocabulary as plain text.
        return token.encode()


def sentence_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE_MARK, " ").encode()
