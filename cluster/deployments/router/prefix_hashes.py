"""Hashes the prefixes of a request body, so that the router can recognise a conversation that continues."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import msgspec

_MAX_CHUNKS = 4096
_CHUNK_CHARACTERS, _CHUNK_TOKENS = 256, 64


class _Part(msgspec.Struct):
    text: str = ""
    image_url: object = None
    source: object = None  # Anthropic's image block has its file here.


class _Message(msgspec.Struct):
    """A message's role, text and images.

    Other fields are ignored, because clients move cache markers between turns, and wrap a string in a list to add one.
    """

    role: str = ""
    content: str | list[_Part] | None = None


class _Body(msgspec.Struct):
    messages: list[_Message] | None = None
    input: str | list[_Message] | None = None
    prompt: str | list[int] | None = None
    cache_salt: str | None = None


def prefix_hashes(body: bytes) -> list[bytes]:
    """Return the hash of each prefix, shortest first. An unknown body has none, and the replica validates it."""
    try:
        request = msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError):
        return []
    # Without the salt, the choice of replica would tell one client that another had sent the same prompt.
    digest, found = hashlib.blake2b(msgspec.json.encode(request.cache_salt), digest_size=16), []
    for chunk in islice(_chunks(request), _MAX_CHUNKS):
        digest.update(msgspec.json.encode(chunk))
        found.append(digest.digest())
    return found


def _chunks(request: _Body) -> Iterator[object]:
    """Yield the units in which prefixes grow: whole messages, images, or fixed-size chunks of a raw prompt."""
    turns = request.messages or request.input or []
    for turn in [_Message("user", turns)] if isinstance(turns, str) else turns:
        yield turn.role, turn.content if isinstance(turn.content, str) else "".join(p.text for p in turn.content or ())
        if isinstance(turn.content, list):
            yield from filter(None, (part.image_url or part.source for part in turn.content))
    if prompt := request.prompt:
        size = _CHUNK_CHARACTERS if isinstance(prompt, str) else _CHUNK_TOKENS
        yield from (prompt[stop - size : stop] for stop in range(size, len(prompt) + 1, size))
