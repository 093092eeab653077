"""The tools of POST /v1/responses. The model sees each as a function."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import Fields, LimitedSchema
from tandem.cluster.api.protocols.conversation import MAX_TOOLS, ToolName, make_tool
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.free_form import free_form_tool

SEARCH = "tool_search"

# OpenAI's servers would run these. Agents list them unasked, so they are left out rather than refused.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")


class InputFormat(Fields):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Fields):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool = False
    format: InputFormat = InputFormat()  # of a custom tool
    execution: Literal["server", "client"] = "server"  # of a tool search
    tools: list["ResponsesTool"] = Field(default_factory=list, max_length=MAX_TOOLS)  # of a namespace

    @property
    def hosted(self) -> bool:
        """The model sees deferred tools from the start, so the server has none to search for."""
        return self.type.startswith(_HOSTED) or (self.type == SEARCH and self.execution == "server")


class Callee(NamedTuple):
    """A tool under the client's name and type, and as the model sees it."""

    namespace: str
    name: str
    type: str
    tool: Tool


def callees(tools: list[ResponsesTool], param: str, namespace: str = "") -> Iterator[Callee]:
    for index, given in enumerate(tools):
        place, name = f"{param}[{index}]", SEARCH if given.type == SEARCH else given.name
        if given.hosted:
            continue
        if given.type not in ("function", "custom", SEARCH) and (given.type != "namespace" or namespace):
            raise unsupported(place, f"A tool of type `{given.type}`")
        if name is None:
            raise invalid(f"{place}.name", f"`{place}` has no `name`.")
        if given.type == "namespace":
            yield from callees(given.tools, f"{place}.tools", name)
        else:
            yield Callee(namespace, name, given.type, _for_model(full_name(namespace, name), given))


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _for_model(name: str, given: ResponsesTool) -> Tool:
    if given.type == "custom":
        return free_form_tool(name, given.description, given.format.syntax, given.format.definition)
    return make_tool(name, given.description, given.parameters, given.strict)
