"""What the answers of chat and completions spell alike."""

import secrets
import time
from typing import Any

_UNLIKELIEST = -9999.0  # JSON has no infinity; this is OpenAI's stand-in.


def envelope(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{id_prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def token_name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float) -> float:
    return logprob if logprob > _UNLIKELIEST else _UNLIKELIEST
