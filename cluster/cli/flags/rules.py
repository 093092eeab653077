"""What a flag can do to the settings, and the words in which the tables of flags say it."""

import difflib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from tandem.cluster.errors import ConfigError


class UnknownFlag(ConfigError):
    """The command line itself is wrong, whatever its values."""


@dataclass
class Line:
    """A command line, as far as it has been read."""

    program: str | None = None  # the server that it was written for, if it names one
    settings: dict[str, Any] = field(default_factory=dict)  # by the names of the config's fields
    held: dict[str, Any] = field(default_factory=dict)  # values whose meaning depends on other flags
    environment: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)

    @property
    def note(self) -> str:
        """All that was not done as asked. It has no ignored flag's value, which could be a secret."""
        sentences = [f"Ignored, with no effect here: {', '.join(dict.fromkeys(self.ignored))}."] * bool(self.ignored)
        return " ".join([*sentences, *self.replaced])

    def template_variables(self, **variables: Any) -> None:
        self.settings["chat_template_kwargs"] = self.settings.get("chat_template_kwargs", {}) | variables


Action = Callable[[Line, str, Sequence[str]], None]  # given the flag as typed, and its values; may raise ValueError


@dataclass(frozen=True)
class Rule:
    """`usage` is a flag's spellings, which may hold `*`, then what follows it, if anything.

    That is `X` for a value, `X...` for one or more, and `[a|b]` for a word that is taken only if it ends in either.
    """

    usage: str
    action: Action

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def needs_value(self) -> bool:
        return self.usage.split()[-1][0] not in "-["

    def values_among(self, following: Sequence[str]) -> list[str]:
        shape = self.usage.split()[-1]
        if shape.startswith("["):
            return [word for word in following[:1] if word.lower().endswith(tuple(shape[1:-1].split("|")))]
        values = list(takewhile(lambda word: not is_flag(word), following)) if self.needs_value else []
        return values if shape.endswith("...") else values[:1]


def is_flag(word: str) -> bool:
    """As opposed to a value, such as -1."""
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def sets(usage: str, name: str, value: object = None) -> Rule:
    """To `value`, or else to the flag's own."""
    return Rule(usage, lambda line, _, values: line.settings.update({name: values[0] if value is None else value}))


def holds(usage: str, name: str) -> Rule:
    return Rule(usage, lambda line, _, values: line.held.update({name: values[0] if values else ""}))


def exports(usage: str, variable: str) -> Rule:
    return Rule(usage, lambda line, _, values: line.environment.update({variable: values[0] if values else "1"}))


def ignored(usages: str) -> list[Rule]:
    """Flags, separated by commas, that change neither the answer, the plan nor who may reach the server."""
    return [Rule(usage, lambda line, flag, _: line.ignored.append(flag)) for usage in usages.split(",")]


def refused(reason: str, usages: str, harmless: Sequence[str] = ()) -> list[Rule]:
    """Flags that cannot be passed over without serving something else. Values in `harmless` ask for nothing."""

    def refuse(line: Line, flag: str, values: Sequence[str]) -> None:
        if not values or values[0].lower() not in harmless:
            raise ValueError(reason)
        line.ignored.append(flag)

    return [Rule(usage, refuse) for usage in usages.split(",")]


def refused_unless(is_neutral: Callable[[float], bool], reason: str, usages: str) -> list[Rule]:
    """Flags whose number turns on something that Tandem lacks, unless the number is neutral."""

    def refuse(line: Line, flag: str, values: Sequence[str]) -> None:
        if not is_neutral(float(values[0])):
            raise ValueError(reason)
        line.ignored.append(flag)

    return [Rule(usage, refuse) for usage in usages.split(",")]


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}); put it in single quotes, with straight double ones inside"
        ) from None
    if not isinstance(value, dict):
        raise ValueError('it must be a JSON object, as in {"name": 1}')
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    bare = {each.lstrip("-"): each for each in known if "*" not in each}
    nearest = difflib.get_close_matches(word.lstrip("-").lower()[:100], bare, n=1, cutoff=0.5)
    return f"; did you mean {bare[nearest[0]]}?" if nearest else ""
