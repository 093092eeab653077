"""The seed inputs that the fuzz targets for requests and replies share."""

from support.models import chat_templates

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

MARKUP = [marker for family in chat_templates.FAMILIES.values() for marker in family.markers]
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
    """Return reasoning and a call, as the family's own template writes them."""
    reasoning = "Hm." if chat_templates.FAMILIES[family].reasons else ""
    tokens = chat_templates.reply_tokens(family, [TOOL], reasoning, calls=[("weather", ARGUMENTS)])
    return chat_templates.template(family).tokenizer.decode(tokens[:-1], keep_special=True)
