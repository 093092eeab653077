"""Inspects and rewrites JSON schemas. They come from clients, so no function assumes that one is well formed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

MAX_SCHEMA_BYTES = 128 * 2**10
MAX_SCHEMA_DEPTH = 64

Schema = dict[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_BY_NAME = {"properties", "patternProperties", *_DEFINITIONS}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class SchemaError(ValueError):
    """The schema cannot be enforced."""


@dataclass(frozen=True)
class Property:
    key: str
    schema: Any
    required: bool


@dataclass(frozen=True)
class StringSchema:
    """A string schema that is simple enough to enforce on unquoted text."""

    choices: list[str] | None  # None allows any text.
    nullable: bool


def levels(document: dict[str, Any]) -> Iterator[list[Any]]:
    """Yield a document's objects and arrays, one nesting level at a time."""
    level: list[Any] = [document]
    while level:
        yield level
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inside if isinstance(item, dict | list)]


def check_schema_limits(schema: Schema) -> Schema:
    if sum(1 for _ in levels(schema)) > MAX_SCHEMA_DEPTH:
        raise SchemaError(f"it nests more than {MAX_SCHEMA_DEPTH} objects and arrays")
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
    return schema


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the schemas that a value may match.

    It expands a lone `$ref` or `anyOf` and lists of types, and drops annotations.
    """
    found: list[Schema] = []
    seen, pending = set(), [schema]
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        given = each if isinstance(each, dict) else {"allOf": [each]}
        own = {key: value for key, value in given.items() if key not in _ANNOTATIONS and key not in _DEFINITIONS}
        if own.keys() == {"$ref"} and (target := _resolve_ref(own["$ref"], root)) is not None:
            pending.append(target)
        elif own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
            pending += reversed(own["anyOf"])
        elif isinstance(own.get("type"), list):
            found += [own | {"type": name} for name in own["type"]]
        else:
            found.append(own)
    return found


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def property_names(root: Schema) -> set[str]:
    """Return the properties that the schema lists in any of its branches."""
    names: set[str] = set()
    seen, pending = set(), [root]
    while pending:
        if isinstance(each := pending.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            names.update(_mapping(each, "properties"))
            pending.append(_resolve_ref(each.get("$ref"), root))
            pending += (part for key in COMBINATORS for part in _list(each, key))
    return names


def property_types(key: str, root: Schema) -> set[str] | None:
    """Return the types that a property may have, or None if the schema does not say. `number` includes `integer`."""
    of_value = _TypeSearch(root, _own_types, silent_branch_allows_all=True)
    for schema_in in (
        lambda each: _mapping(each, "properties").get(key),
        lambda each: None if each.get("patternProperties") else each.get("additionalProperties"),
    ):
        search = _TypeSearch(root, lambda each, pick=schema_in: of_value(pick(each)), silent_branch_allows_all=False)
        if types := search(root):
            return types
    return None


class _TypeSearch:
    """Combines the types that `own` finds in each schema through `$ref` and the combinators. None means any type."""

    def __init__(self, root: Schema, own: Callable[..., set[str] | None], silent_branch_allows_all: bool) -> None:
        self._root, self._own, self._silent_allows_all = root, own, silent_branch_allows_all
        self._known: dict[int, set[str] | None] = {}

    def __call__(self, schema: Any, depth: int = 0) -> set[str] | None:
        if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
            return None
        if id(schema) not in self._known:
            self._known[id(schema)] = set()  # A cyclic reference adds no type.
            parts = [_resolve_ref(schema.get("$ref"), self._root), *_list(schema, "allOf")]
            limits = [self._own(schema), *(self(part, depth + 1) for part in parts)]
            for key in ("anyOf", "oneOf"):
                branches = [self(branch, depth + 1) for branch in _list(schema, key)]
                said = [types for types in branches if types is not None]
                if said and (len(said) == len(branches) or not self._silent_allows_all):
                    limits.append(set().union(*said))
            given = [types for types in limits if types is not None]
            self._known[id(schema)] = set.intersection(*given) if given else None
        return self._known[id(schema)]


def _own_types(schema: Schema) -> set[str] | None:
    named = {name for name in [schema.get("type"), *_list(schema, "type")] if isinstance(name, str)}
    types = named or set(map(type_name, _listed(schema) or ()))
    return types | {"integer"} if "number" in types else types or None


def simple_strings(schema: Any, root: Schema, terminator: str) -> StringSchema | None:
    """Describe a schema that allows only any string, listed strings or null. Return None for other schemas."""
    choices: list[str] = []
    free = nullable = False
    for each in alternatives(schema, root):
        if each == {"type": "null"}:
            nullable = True
        elif each == {"type": "string"}:
            free = True
        else:
            values, others = _listed(each), each.keys() - {"type"}
            if not values or len(others) != 1 or each.get("type", "string") != "string":
                return None
            if not all(isinstance(value, str) and terminator not in value for value in values):
                return None
            choices += values
    return StringSchema(None if free else choices, nullable) if free or choices else None


def simple_properties(schema: Any, root: Schema) -> list[Property] | None:
    """Return the properties of an object schema that does nothing but list them, or else None."""
    options = alternatives(schema, root)
    if len(options) != 1 or options[0].keys() - {"type", "properties", "required", "additionalProperties"}:
        return None
    (own,) = options
    properties, required = own.get("properties"), own.get("required", [])
    if own.get("type", "object") != "object" or not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if not all(isinstance(key, str) and key in properties for key in required):
        return None
    if not properties and own.get("additionalProperties"):
        return None
    return [Property(key, value, key in required) for key, value in properties.items()]


def self_contained(schema: Schema, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, with a copy of `root` if its references need that."""
    moved = _with_references_moved(schema)
    if moved == schema:
        return schema
    return moved | {"$defs": {"root": _with_references_moved(root)}}


def _with_references_moved(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_references_moved(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _with_references_moved(item) for key, item in value.items()}
    if isinstance(value.get("$id"), str):  # References inside would be relative to this `$id`.
        del moved["$id"]
    if isinstance(reference := value.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def simplify(schema: Any, exact: bool) -> Any:
    """Drop two constructs that zod writes into ordinary schemas and llguidance refuses.

    One is a `propertyNames` that allows everything. The other is a pattern with look-around, which stays if `exact`.
    """
    if isinstance(schema, list):
        return [simplify(each, exact) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        always_true = key == "propertyNames" and value == {"type": "string"}
        looks_around = key == "pattern" and isinstance(value, str) and _LOOK_AROUND.search(value)
        if always_true or (looks_around and not exact):
            continue
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: simplify(each, exact) for name, each in value.items()}
        else:
            kept[key] = value if key in ("const", "enum") else simplify(value, exact)
    return kept


def _list(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _mapping(schema: Schema, key: str) -> Schema:
    return value if isinstance(value := schema.get(key), dict) else {}


def _listed(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _resolve_ref(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
