"""Rewrites tool declarations for a template that skips parts of their schemas, as Gemma 4's does."""

import json
import secrets
from dataclasses import replace
from typing import Any

from tandem.cluster.text.grammar.json_schema import COMBINATORS, Schema
from tandem.cluster.text.tool_parsers.base import Tool

# A template does not take a name with this suffix for a keyword. The suffix is cut from the prompt afterwards.
# It is a random run of Unicode noncharacters, after a space that keeps the names' order.
SUFFIX = " " + "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))
KEYWORDS = ("description", "type", "properties", "required", "nullable")

_NESTING = ("$ref", "$defs", "definitions", *COMBINATORS)


def mark_keyword_names(tool: Tool) -> Tool:
    """Add `SUFFIX` to each property name that the template would mistake for a schema keyword."""
    return replace(tool, parameters=_marked(tool.parameters))


def describe_nesting(tool: Tool) -> Tool:
    """Copy references and combinators into the neighbouring description, which the template does show."""
    described = _described(tool.parameters | {"description": tool.description})
    return replace(tool, description=described["description"], parameters=tool.parameters | _inner(described))


def _marked(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if "items" in schema:
        schema = schema | {"items": _marked(schema["items"])}
    if isinstance(listed := schema.get("properties"), dict):
        schema = schema | {"properties": {key + SUFFIX * (key in KEYWORDS): _marked(listed[key]) for key in listed}}
    return schema


def _described(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    changes: Schema = {}
    if isinstance(items := schema.get("items"), dict) and "properties" in items:
        changes["items"] = items | _inner(_described(items))
    if isinstance(listed := schema.get("properties"), dict):
        changes["properties"] = {key: _described(each) for key, each in listed.items()}
    nesting = {key: schema[key] for key in _NESTING if key in schema}
    if isinstance(schema.get("type"), list):  # The template shows nested schemas only under a single type.
        nesting |= {key: schema[key] for key in ("properties", "items", "enum") if key in schema}
        changes = {}
    if nesting:
        note = f"JSON Schema: {json.dumps(nesting, ensure_ascii=False)}"
        changes["description"] = f"{schema.get('description') or ''} {note}".lstrip()
    return schema | changes


def _inner(schema: Schema) -> Schema:
    return {key: schema[key] for key in ("properties", "items") if key in schema}
