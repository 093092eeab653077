"""The tools of POST /v1/responses. The model sees each of them as a function."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import ApiModel, LimitedSchema
from tandem.cluster.api.protocols.conversation import make_tool
from tandem.cluster.api.protocols.fields import MAX_TOOLS, ToolName
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.free_form import free_form_tool

SEARCH = "tool_search"

# OpenAI's servers would run these tools. Agents list them by default, so they are dropped rather than refused.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")


class InputFormat(ApiModel):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(ApiModel):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool = False
    format: InputFormat = InputFormat()  # A custom tool has this field.
    execution: Literal["server", "client"] = "server"  # A tool search has this field.
    tools: list["ResponsesTool"] = Field(default_factory=list, max_length=MAX_TOOLS)  # A namespace has this field.

    @property
    def hosted(self) -> bool:
        """Whether the server would run this tool.

        A tool search on the server has nothing to find, because the model sees deferred tools from the start.
        """
        return self.type.startswith(_HOSTED) or (self.type == SEARCH and self.execution == "server")


class ClientTool(NamedTuple):
    """A tool's namespace, name and type in the client, and the `Tool` that the model sees."""

    namespace: str
    name: str
    type: str
    tool: Tool


def client_tools(tools: list[ResponsesTool], param: str, namespace: str = "") -> Iterator[ClientTool]:
    """Yield the tools that the client runs, with namespaces flattened."""
    for index, given in enumerate(tools):
        place, name = f"{param}[{index}]", SEARCH if given.type == SEARCH else given.name
        if given.hosted:
            continue
        if given.type not in ("function", "custom", SEARCH) and (given.type != "namespace" or namespace):
            raise unsupported(place, f"A tool of type `{given.type}`")
        if name is None:
            raise invalid(f"{place}.name", f"`{place}` has no `name`.")
        if given.type == "namespace":
            yield from client_tools(given.tools, f"{place}.tools", name)
        else:
            yield ClientTool(namespace, name, given.type, _for_model(full_name(namespace, name), given))


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _for_model(name: str, given: ResponsesTool) -> Tool:
    if given.type == "custom":
        return free_form_tool(name, given.description, given.format.syntax, given.format.definition)
    return make_tool(name, given.description, given.parameters, given.strict)
