"""Names for the beginnings of a request, by which a later turn is known to continue an earlier one."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import msgspec

_MOST_PIECES = 4096
_PIECE_CHARACTERS, _PIECE_TOKENS = 256, 64


class _Part(msgspec.Struct):
    text: str = ""


class _Turn(msgspec.Struct):
    """Only its words count: clients move cache markers from turn to turn, and wrap a string in a list to carry one."""

    role: str = ""
    content: str | list[_Part] | None = None


class _Body(msgspec.Struct):
    messages: list[_Turn] | None = None
    input: str | list[_Turn] | None = None
    prompt: str | list[int] | None = None
    cache_salt: str | None = None


def prefix_hashes(body: bytes) -> list[bytes]:
    """The shortest first. Empty for a body of any other shape, which is the replica's to judge."""
    try:
        request = msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError):
        return []
    # Without the salt, the choice of replica would tell one client that another had sent the same prompt.
    digest, found = hashlib.blake2b(msgspec.json.encode(request.cache_salt), digest_size=16), []
    for piece in islice(_pieces(request), _MOST_PIECES):
        digest.update(msgspec.json.encode(piece))
        found.append(digest.digest())
    return found


def _pieces(request: _Body) -> Iterator[object]:
    turns = request.messages or request.input or []
    for turn in [_Turn("user", turns)] if isinstance(turns, str) else turns:
        yield turn.role, turn.content if isinstance(turn.content, str) else "".join(p.text for p in turn.content or ())
    if prompt := request.prompt:
        size = _PIECE_CHARACTERS if isinstance(prompt, str) else _PIECE_TOKENS
        yield from (prompt[stop - size : stop] for stop in range(size, len(prompt) + 1, size))
