"""Changes one value of a JSON document. Changing its bytes would seldom get past the JSON parser."""

import json

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 255, 1000, 2**16, 10**6, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1, 2**64, 10**400]
FRACTIONS = [0.0, 0.5, -0.5, 1.5, 1e-320, 1e30, 1e308, float("inf"), float("nan")]
TEXTS = [
    "",
    " ",
    "\0",
    "\n",
    "\r\n",
    "\ud83d",
    "\ufeff",
    "é😀",
    "²",
    "٣",
    "İ",
    "~",
    "~x",
    "..",
    "/",
    "\\",
    '"',
    "{}",
    "%s",
]
ODDITIES = [None, True, False, [], {}, [[]], [{}], [None], [0], [""], {"": None}, "9" * 400, "9" * 5000, "x" * 300]
VALUES = NUMBERS + FRACTIONS + TEXTS + ODDITIES


def spelled(documents):
    return [json.dumps(document).encode() for document in documents]


def parsed(data, **kinds):
    """Return the object, or None unless its members have these types."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    fits = isinstance(document, dict) and all(isinstance(document.get(key), kind) for key, kind in kinds.items())
    return document if fits else None


class Mutator:
    def __init__(self, seeds, mutate_bytes, words=()):
        """`words` are keys and texts that the seeds lack."""
        self._mutate_bytes = mutate_bytes
        self._members = [member for seed in seeds for member in _members(parsed(seed))]
        self._words = list(words) or TEXTS

    def mutate(self, data, rng):
        if (document := parsed(data)) is None:
            return self._mutate_bytes(data)
        try:
            return json.dumps(self._changed(document, rng, stay=0)).encode()
        except (RecursionError, ValueError):
            return data

    def _changed(self, value, rng, stay):
        """Descend at random, so that a long list does not attract every change."""
        if not isinstance(value, dict | list) or not value or rng.random() < stay:
            return self._other(value, rng)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = self._changed(value[key], rng, stay=0.25)
        return value

    def _other(self, value, rng):
        key, borrowed = rng.choice(self._members)
        new = rng.choice([borrowed, rng.choice(VALUES), rng.choice(self._words)])
        chance = rng.random()
        if chance < 0.25:
            return new
        if chance < 0.27:
            for _ in range(rng.choice([1, 70, 300])):
                value = {key: value} if chance < 0.26 else [value]
            return value
        if isinstance(value, dict | list) and value and chance < 0.45:
            del value[rng.choice(list(value) if isinstance(value, dict) else range(len(value)))]
            return value
        if isinstance(value, dict):
            return value | ({key: borrowed} if chance < 0.7 else {rng.choice([key, rng.choice(self._words)]): new})
        if isinstance(value, list):
            at = rng.randint(0, len(value))
            return value[:at] + rng.choice([[new], value[at : at + 1], [rng.choice(self._words)]]) + value[at:]
        if isinstance(value, str):
            return self._other_text(value, rng)
        if type(value) is int:
            return rng.choice([value + 1, value - 1, value * 2, value // 2, -value, rng.choice(NUMBERS)])
        return rng.choice(FRACTIONS) if isinstance(value, float) else not value

    def _other_text(self, text, rng):
        if rng.random() < 0.4:
            return self._mutate_bytes(text.encode(errors="replace")).decode(errors="replace")
        start = rng.randint(0, len(text))
        end = min(len(text), start + rng.choice([0, 0, 1, 5, 30, len(text)]))
        middle = rng.choice(
            ["", rng.choice(TEXTS), rng.choice(self._words), text[start:end][:30] * rng.choice([2, 300])]
        )
        return text[:start] + middle + text[end:]


def _members(value):
    if isinstance(value, dict):
        yield from value.items()
    if isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value)[:60]:
            yield from _members(item)
