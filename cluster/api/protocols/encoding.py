"""What the routes' answers spell alike."""

import secrets
from typing import Any

import msgspec

_UNLIKELIEST = -9999.0  # JSON has no infinity; this is OpenAI's stand-in.

encode = msgspec.json.Encoder().encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def token_name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float) -> float:
    return logprob if logprob > _UNLIKELIEST else _UNLIKELIEST
