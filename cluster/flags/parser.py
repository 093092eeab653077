"""Turns the words of a command line into settings.

argparse cannot do this. It would read `-ctx` as `-c tx`, and it has no patterns for families of flags.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from tandem.cluster.config import ServerConfig
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags import ds4, env_vars, llama_cpp, vllm
from tandem.cluster.flags.rules import CommandLine, Rule, UnknownFlag, is_flag, sets, suggestion

_PROGRAMS = {
    "llama-server": r"llama-server|llama serve",
    "vllm": r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server",
    "ds4": r"ds4(-server|-agent)?",
}
# These values are case-insensitive.
_CHOICES = ("device", "spec_type", "split_mode", "cache_type_k", "cache_type_v")
# A typed flag replaces every setting of its group that a file or a variable gave.
ALTERNATIVES = (
    ("model",),
    ("api_key", "api_key_file"),
    ("chat_template", "chat_template_file"),
    ("repeat_penalty", "repetition_penalty"),
)
_SWITCHES = dict.fromkeys(("on", "enabled", "true", "1"), True)
_SWITCHES |= dict.fromkeys(("off", "disabled", "false", "0"), False)
_LONG_DASHES = "\N{EN DASH}\N{EM DASH}"  # Word processors turn two hyphens into these.
_SHORT_DASHES = "\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{MINUS SIGN}"
_LINE_ENDS = ("\\", "^", "`")  # Other shells continue a line with these, and pasting leaves them in.


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def program_of(words: Sequence[str]) -> tuple[str | None, int]:
    """Return the server that the first words name, if any, and the number of those words."""
    command = [re.split(r"[/\\]", word)[-1].removesuffix(".exe") for word in words[:1]] + list(words[1:3])
    for program, pattern in _PROGRAMS.items():
        for count in (1, 2, 3):
            if re.fullmatch(pattern, " ".join(command[:count])):
                return program, count
    return None, 0


def parse_command_line(
    words: Sequence[str], extra: Sequence[Rule] = (), environment: Mapping[str, str] | None = None
) -> CommandLine:
    """Parse a command line.

    `extra` holds a subcommand's own flags. If `environment` is given, the named program's variables and config files
    apply.
    """
    words = clean_words(words)
    program, count = program_of(words)
    line = CommandLine(program)
    rules = [*extra, *_all_rules()]
    from_file, typed = _with_config_file(words[count:])
    if program == "llama-server" and environment is not None:
        _inherit(line, rules, environment, typed)
    _apply(line, rules, from_file)
    fallbacks = [{name: line.settings.pop(name) for name in group if name in line.settings} for group in ALTERNATIVES]
    _apply(line, rules, typed)
    for word in line.deferred.get("words", []):
        if re.fullmatch(r"[A-Z][A-Z_0-9]+=.*", word):
            raise ConfigError(f"{word.partition('=')[0]} is an environment variable: set it before `tandem`")
        if line.settings.setdefault("model", word) != word:
            raise ConfigError(f"two models are named: {line.settings['model']} and {word}")
    for group, fallback in zip(ALTERNATIVES, fallbacks, strict=True):
        if line.settings.keys().isdisjoint(group):
            line.settings |= fallback
    env_vars.refuse_unsupported(line, environment or {})
    for name in line.settings.keys() & _CHOICES:
        line.settings[name] = line.settings[name].strip().lower()
    try:
        for dialect in (vllm, ds4, llama_cpp):
            dialect.finish(line)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return line


def words_of_key(flag: str, value: str) -> list[str]:
    """Return the words that a key of an INI file stands for. `flag` has two dashes, even if it is a short one."""
    rules = _all_rules()
    flag = _spelled(flag, rules)
    return _words_for(rule_for(flag, rules), flag, value, rules)


def keys_replaced_by(flag: str) -> set[str]:
    """Return the keys that this one overrides: its spellings, those of its opposite, and its alternatives."""
    rules = _all_rules()
    flag = _spelled(flag, rules)
    groups = [[flag_of(name) for name in group] for group in ALTERNATIVES]
    flags = {flag, *_opposite_switch(flag, rules), *(each for group in groups if flag in group for each in group)}
    flags.update(*[rule.spellings for rule in rules if not flags.isdisjoint(rule.spellings)])
    return {f"--{each.lstrip('-')}" for each in flags}


def clean_words(words: Sequence[str]) -> list[str]:
    return [_clean_word(word) for word in words if word.strip() not in _LINE_ENDS]


def _clean_word(word: str) -> str:
    """Undo the damage that web pages and Windows files do to a flag. Values are left alone."""
    flag, equals, value = word.strip().lstrip("\N{ZERO WIDTH NO-BREAK SPACE}").partition("=")
    flag = re.sub(f"[{_SHORT_DASHES}]", "-", re.sub(f"^[{_LONG_DASHES}]-?", "--", flag))
    if not is_flag(flag) or " " in flag:
        return word.removesuffix("\r")
    if flag.startswith("--"):  # Case matters in short flags, such as -c and -C, and in the keys after a dot.
        name, dot, key = flag.partition(".")
        flag = name.lower() + dot + key
    return flag.replace("_", "-") + equals + value


def _all_rules() -> list[Rule]:
    return [*llama_cpp.RULES, *vllm.RULES, *ds4.RULES, *_own_rules()]


def _own_rules() -> Iterator[Rule]:
    for name, field in ServerConfig.model_fields.items():
        spellings = " ".join([flag_of(name), *ServerConfig.aliases(name)])
        yield sets(spellings, name, True) if field.annotation is bool else sets(f"{spellings} X", name)


def _with_config_file(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the flags from vLLM's `--config` file, and the typed flags, which override them."""
    for at, word in enumerate(words):
        flag, equals, path = word.partition("=")
        if flag == "--config":
            if not equals and not words[at + 1 :]:
                raise UnknownFlag("--config needs a value")
            try:
                filed = vllm.words_of_file(path if equals else words[at + 1])
            except ValueError as error:
                raise ConfigError(f"--config: {error}") from None
            return [_clean_word(each) for each in filed], words[:at] + words[at + (1 if equals else 2) :]
    return [], words


def _inherit(line: CommandLine, rules: Sequence[Rule], environment: Mapping[str, str], typed: Sequence[str]) -> None:
    """Apply llama.cpp's config files, then its variables, except where a typed flag overrides them."""
    overridden = [rule_for(word.partition("=")[0], rules) for word in typed if is_flag(word)]
    from_files = list(env_vars.config_file_flags(environment))
    for source, flag, value in [*from_files, *env_vars.variable_flags(environment)]:
        flag = _spelled(flag, rules)
        try:
            if (rule := rule_for(flag, rules)) not in overridden:
                _apply(line, rules, _words_for(rule, flag, value, rules))
        except ConfigError as error:
            if not (isinstance(error, UnknownFlag) and (source, flag, value) in from_files):
                raise ConfigError(f"{source}: {error}") from None
            line.ignored.append(source)  # llama.cpp's other programs share the file.


def _spelled(key: str, rules: Sequence[Rule]) -> str:
    """A file's key has two dashes, and may be a short flag."""
    return key[1:] if any(key[1:] in rule.spellings for rule in rules) else key


def _opposite_switch(flag: str, rules: Sequence[Rule]) -> list[str]:
    """Return the switch that undoes this one, if any. --mmproj does not undo --no-mmproj, because it takes a path."""
    opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    switches = {spelling for rule in rules if not rule.needs_value for spelling in rule.spellings}
    return [opposite] if {flag, opposite} <= switches else []


def _words_for(rule: Rule, flag: str, value: str, rules: Sequence[Rule]) -> list[str]:
    """Return the flag that a variable's value stands for. A switch that is off stands for its opposite, if any."""
    switch = _SWITCHES.get(value.strip().lower())
    if rule.needs_value or switch is None:
        return [f"{flag}={value}"]
    if rule.usage.endswith("]"):
        return [f"{flag}={'on' if switch else 'off'}"]
    return [flag] if switch else _opposite_switch(flag, rules)


def _apply(line: CommandLine, rules: Sequence[Rule], words: Sequence[str]) -> None:
    at = 0
    while at < len(words):
        word, at = words[at], at + 1
        if not is_flag(word):
            line.deferred.setdefault("words", []).append(word)
            continue
        flag, equals, value = word.partition("=")
        rule = rule_for(flag, rules)
        values = rule.values_among([value] if equals else words[at:])
        if equals and rule.needs_value:
            values = [value]  # After `=`, a value may look like a flag.
        at += 0 if equals else len(values)
        try:
            if rule.needs_value and not values:
                raise UnknownFlag(f"{flag} needs a value; one that begins with a dash goes after =")
            rule.action(line, flag, values)
        except UnknownFlag:
            raise
        except ValueError as error:
            raise ConfigError(f"{flag}: {error}") from None
        if equals and not values:
            raise UnknownFlag(f"{flag} does not take that value")


def rule_for(flag: str, rules: Sequence[Rule]) -> Rule:
    """Return the flag's rule. An exact spelling takes precedence over a pattern."""
    for matches in (str.__eq__, fnmatchcase):
        for rule in rules:
            if any(matches(flag, spelling) for spelling in rule.spellings):
                return rule
    known = [spelling for rule in rules for spelling in rule.spellings]
    raise UnknownFlag(f"there is no flag {flag}{suggestion(flag, ['--config', *known])}")
