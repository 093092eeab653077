"""Parses sizes and lists. Every multiple is binary: a "16 GB" GPU holds 16 GiB, and 32k is 32,768."""

import re

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?(b?)")
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+")
_REPEATED = re.compile(r"(\d{1,20})\s*[x*\N{MULTIPLICATION SIGN}]\s*(.+)", re.IGNORECASE)
_MAX_REPEATS = 1024


def parse_count(value: object) -> object:
    """Parse a count such as "32k" or "32,768". Any value but a string is returned for the caller to validate."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower().replace("_", "")
    match = _SIZE.fullmatch(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    if not match or match[3] or _scaled(match) % 1:
        raise ValueError(f"{value!r} is not a whole number such as 4096 or 32k")
    return int(_scaled(match))


def parse_bytes(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or not 1 <= _scaled(match) < 2**60:
        raise ValueError(f"{value!r} is not a size such as 16GB, 15.5GiB or 512m")
    if _scaled(match) < 2**20:
        raise ValueError(f"{value!r} needs a {'larger ' * bool(match[2])}unit, as in {match[1]}GiB")
    return int(_scaled(match))


def parse_mib(value: object) -> object:
    """Parse a number of MiB, or a size with a unit. Any value but a string is returned for the caller to validate."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    return int(text) if re.fullmatch(r"[-+]?\d{1,20}", text) else parse_bytes(text) >> 20


def parse_byte_list(value: object) -> tuple[int, ...]:
    """Parse a list of sizes such as "24GiB,16GiB" or "2x16GiB"."""
    sizes = []
    for item in split_list(value):
        repeated = _REPEATED.fullmatch(str(item))
        count, size = (int(repeated[1]), repeated[2]) if repeated else (1, item)
        if not 1 <= count <= _MAX_REPEATS:
            raise ValueError(f"{item!r} must name between 1 and {_MAX_REPEATS} devices")
        sizes += [parse_bytes(size)] * count
    return tuple(sizes)


def split_list(value: object) -> list[object]:
    """Return the items of a list, of a string with commas or slashes, or of a single value."""
    if isinstance(value, str):
        value = [item.strip() for item in re.split("[,/]", value) if item.strip()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError("the list is empty")
    return items


def _scaled(match: re.Match[str]) -> float:
    return float(match[1]) * 1024 ** (" kmgt".index(match[2] or " "))
