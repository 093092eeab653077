"""Parses llama.cpp's `samplers` setting, which lists the samplers that run, in order."""

import re
from typing import Annotated

from pydantic import BeforeValidator

# This is llama.cpp's default order, with the letter that stands for each sampler.
_LETTERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
}
_SPELLINGS = {spelling: name for name, letter in _LETTERS.items() for spelling in (name.replace("_", ""), letter)}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}
# Clients still send these names from older llama.cpp versions. Today's llama.cpp skips them.
_SPELLINGS |= {"typicalp": "typ_p", "typical": "typ_p"}
_FIXED_ORDER = ("penalties", "top_k", "top_p", "min_p")

TEMPERATURE_FIRST = ("penalties", "temperature", "top_k", "top_p", "min_p")
TEMPERATURE_LAST = (*_FIXED_ORDER, "temperature")


def temperature_is_last(samplers: tuple[str, ...]) -> bool:
    return "temperature" in samplers and not {"top_p", "min_p"}.isdisjoint(samplers[: samplers.index("temperature")])


def _parse(value: object) -> tuple[str, ...]:
    """Return the samplers' names. Those that Tandem lacks are omitted: their settings are refused, so they are off."""
    if isinstance(value, str):
        value = list(value) if re.fullmatch(f"[{''.join(_LETTERS.values())}]+", value) else value.split(";")
        value = ["temperature"] if "".join(value) == "temp" else value
    if not isinstance(value, list | tuple):
        raise ValueError("expected the names of samplers, as in top_k;top_p;temperature")
    names = []
    for word in filter(None, (str(each).strip() for each in value)):
        if (name := _SPELLINGS.get(re.sub("[-_]", "", word.lower()))) is None:
            raise ValueError(f"the sampler {word[:40]!r} is not supported; choose from {', '.join(TEMPERATURE_LAST)}")
        if name in TEMPERATURE_LAST:
            names.append(name)
    # The temperature does not change which tokens top-k keeps, so those two may come in either order.
    orders = (TEMPERATURE_FIRST, TEMPERATURE_LAST, ("penalties", "top_k", "temperature", "top_p", "min_p"))
    if not any(names == [name for name in order if name in names] for order in orders):
        raise ValueError(f"the order must be {';'.join(TEMPERATURE_LAST)}, or that with the temperature before top_p")
    return tuple(names)


Samplers = Annotated[tuple[str, ...], BeforeValidator(_parse, json_schema_input_type=str | list[str])]
