"""What the targets for requests and replies start from."""

from support import dialects

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]+$"},
        "days": {"type": ["integer", "null"], "minimum": 1},
        "unit": {"anyOf": [{"enum": ["c", "f"]}, {"const": "k"}, {"type": "null"}]},
        "near": {"type": "array", "items": {"$ref": "#/$defs/place"}},
    },
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "object", "properties": {"name": {"type": "string"}}}},
}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"city": 'a"b\\é', "days": 3, "unit": None, "near": [{"name": "x"}]}

MARKUP = [marker for family in dialects.FAMILIES.values() for marker in family.markers]
MARKUP += ["\\u", "\\ud83d", "\\", "1e999", "NaN", "{", "[", "}", "]", '"', ":", ",", "</parameter>", "</function>"]
MARKUP += ["\n```\n", "\n<function=weather>\n", "\n<parameter=city>\n", "\ncall:weather{", ",city:", "'", "("]
KEYWORDS = ["$ref", "$id", "#", "allOf", "oneOf", "not", "format", "date", "maxLength", "minItems", "multipleOf"]
KEYWORDS += [
    "propertyNames",
    "patternProperties",
    "x-guidance",
    "(?!x)",
    "string",
    "number",
    "boolean",
    "array",
    "object",
]


def reply_of(family):
    """Reasoning and a call, as the family's own template writes them."""
    reasoning = "Hm." if dialects.FAMILIES[family].reasons else ""
    tokens = dialects.spoken(family, [TOOL], reasoning, calls=[("weather", ARGUMENTS)])
    return dialects.template(family).tokenizer.decode(tokens[:-1], keep_special=True)
