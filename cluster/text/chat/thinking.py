"""Resolves the several spellings of the thinking switch to one value."""

from collections.abc import Mapping
from typing import Any

from tandem.cluster.text.chat.template import TemplateError

SWITCHES = ("enable_thinking", "thinking")  # Templates read one or the other. The first wins if they disagree.


def thinking_setting(variables: Mapping[str, Any]) -> bool | None:
    """What a set of template variables says about thinking. Raises TemplateError."""
    given = [name for name in SWITCHES if variables.get(name) is not None]
    for name in given:
        if variables[name] not in (True, False):  # A template would take "false" for true.
            raise TemplateError(f"`{name}` in `chat_template_kwargs` must be true or false.")
    if given:
        return bool(variables[given[0]])
    return False if variables.get("reasoning_effort") == "none" else None


def with_switch(variables: Mapping[str, Any], *choices: bool | None) -> dict[str, Any]:
    """Sets both switches to the first choice that is not None. Without one, the template decides."""
    others = {name: value for name, value in variables.items() if name not in SWITCHES}
    thinks = next((choice for choice in choices if choice is not None), None)
    if thinks is not None and thinks == (others.get("reasoning_effort") == "none"):  # The effort contradicts it.
        others.pop("reasoning_effort", None)
    return others if thinks is None else others | dict.fromkeys(SWITCHES, thinks)
