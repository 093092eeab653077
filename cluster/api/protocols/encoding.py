"""Helpers that encode ids, events, tokens and log-probabilities alike in all protocols."""

import secrets
from typing import Any

import msgspec

_MIN_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI sends this value instead.

encode = msgspec.json.Encoder().encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode_event(event: dict[str, Any]) -> bytes:
    """Encode a server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def token_text(piece: bytes) -> str:
    """Return a token's text, or OpenAI's `bytes:` notation if the token is not valid UTF-8."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def clamp_logprob(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
