"""Resolves the template variables that turn thinking on or off to one value."""

from collections.abc import Mapping
from typing import Any

from tandem.cluster.text.chat.template import TemplateError

# Templates read one or the other. The first wins if they disagree.
THINKING_VARIABLES = ("enable_thinking", "thinking")


def thinking_setting(variables: Mapping[str, Any]) -> bool | None:
    """Return whether these variables turn thinking on, or None if they do not say. Raise TemplateError if invalid."""
    given = [name for name in THINKING_VARIABLES if variables.get(name) is not None]
    for name in given:
        if variables[name] not in (True, False):  # A template would take "false" for true.
            raise TemplateError(f"`{name}` in `chat_template_kwargs` must be true or false.")
    if given:
        return bool(variables[given[0]])
    return False if variables.get("reasoning_effort") == "none" else None


def with_thinking(variables: Mapping[str, Any], *choices: bool | None) -> dict[str, Any]:
    """Set both thinking variables to the first choice that is not None. If there is none, the template decides."""
    others = {name: value for name, value in variables.items() if name not in THINKING_VARIABLES}
    thinking = next((choice for choice in choices if choice is not None), None)
    # An effort that contradicts the choice is dropped.
    if thinking is not None and thinking == (others.get("reasoning_effort") == "none"):
        others.pop("reasoning_effort", None)
    return others if thinking is None else others | dict.fromkeys(THINKING_VARIABLES, thinking)
