"""Reads llama.cpp's presets file, in which each section names a model and each key is one of its flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.env_vars import flag_of_key
from tandem.cluster.flags.parser import keys_replaced_by, parse_command_line, words_of_key
from tandem.cluster.flags.rules import CommandLine
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_text

EVERY_MODEL = "*"

_SECTION = re.compile(r"\[([^\]]+)\]\s*(?:[;#].*)?")
_KEY = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)\s*(?:=(.*)|[;#].*|)")
# As in llama.cpp, a comment needs no space before it. Unlike there, quotes and the list of samplers may hold a `;`.
_VALUE = re.compile(r"""(?:^\s*'[^']*'|"(?:\\.|[^"\\])*"|[^;#])*""")
_SAMPLERS = re.compile(r"\s*\w+(?:;\w+)+")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_NO_EFFECT = ("--version", "--dedup-cache-models")
_TRUE, _FALSE = ("true", "on", "enabled", "1"), ("false", "off", "disabled", "0")

Section = dict[str, str]  # It maps flags to their values.


@dataclass
class Preset:
    """One model's flags, and the keys that only a presets file has."""

    line: CommandLine
    aliases: list[str] = field(default_factory=list)
    load_on_startup: bool = False


def read_sections(path: Path) -> dict[str, Section]:
    """Return the sections by name. Keys above the first are for every model, unless they name one, `default`."""
    try:
        text = read_text(path, downloaded=False)
    except CheckpointError as error:
        raise ConfigError(f"--models-preset: {error}") from None
    top: Section = {}
    sections: dict[str, Section] = {}
    current = top
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if header := _SECTION.fullmatch(line):
            current = sections.setdefault(header[1].strip(), {})
        elif pair := _KEY.fullmatch(line):
            if (flag := flag_of_key(pair[1])) not in _NO_EFFECT:
                current.pop(flag, None)
                current[flag] = "true" if pair[2] is None else _value(flag, pair[2])
        elif line and line[0] not in ";#":  # The line is not quoted, since it could hold a secret.
            raise ConfigError(f"{path}, line {number}: it is neither a [section] nor a key, as in `ctx-size = 8192`")
    name = "default" if top.keys() & {"--model", "--m", "--hf", "--hf-repo"} else EVERY_MODEL
    if top:
        sections[name] = top | sections.get(name, {})
    return sections


def parse_preset(*sections: Mapping[str, str]) -> Preset:
    """Parse sections, of which the later override the earlier. Raise ConfigError for a key that cannot be honoured."""
    merged: Section = {}
    for section in sections:
        replaced = {key for flag in section for key in keys_replaced_by(flag)}
        merged = {flag: value for flag, value in merged.items() if flag not in replaced} | dict(section)
    on_startup = merged.pop("--load-on-startup", "false").lower()
    if on_startup not in (*_TRUE, *_FALSE):
        raise ConfigError("load-on-startup must be true or false")
    if "--stop-timeout" in merged:
        merged["--drain-timeout"] = merged.pop("--stop-timeout")
    line = parse_command_line([word for flag, value in merged.items() for word in words_of_key(flag, value)])
    if line.environment:
        raise ConfigError(
            f"{' and '.join(line.environment)} would apply to the whole server; set that outside the file"
        )
    aliases = [name.strip() for name in line.settings.pop("alias", "").split(",") if name.strip()]
    return Preset(line, aliases, on_startup in _TRUE)


def _value(flag: str, text: str) -> str:
    match = (flag == "--samplers" and _SAMPLERS.match(text)) or _VALUE.match(text)
    assert match
    quoted = _QUOTED.fullmatch(value := match[0].strip())
    return quoted[1] or quoted[2] or "" if quoted else value
