"""Lists the models of --models-dir and --models-preset, each with its own settings. It opens no model."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.cluster.config import AppConfig, Config, ServerConfig
from tandem.cluster.config.serving import ServingSettings
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import ALTERNATIVES, flag_of
from tandem.cluster.flags.presets import EVERY_MODEL, Section, parse_preset, read_sections
from tandem.cluster.process.paths import user_home
from tandem.workers.checkpoint.gguf_model import models_among
from tandem.workers.sources.gguf_choice import DRAFTER_KEYWORDS, choose_projector

_GGUF_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.+-]+)?")
_PATHS = ("model", "model_draft", "mmproj", "chat_template_file", "generation_config")
_OF_THE_SERVER = {
    *(ServingSettings.model_fields.keys() - {"sleep_idle_seconds"}),
    *(ServerConfig.model_fields.keys() - Config.model_fields.keys()),
    *(AppConfig.model_fields.keys() - Config.model_fields.keys()),
    *("api_key_file", "cors_origins", "replicas"),
}
_KEYS = {"api_key", "api_key_file"}


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    config: Config | None  # It is None if the model's settings are refused, and `error` then says why.
    error: str | None = None
    aliases: Sequence[str] = ()
    load_on_startup: bool = False
    note: str = ""  # It lists the keys that have no effect.


@dataclass(frozen=True)
class _Found:
    """A model of the folder, and the files beside it that belong to it."""

    model: Path
    companions: Mapping[str, Path] = field(default_factory=dict)


class _WithFoundMmproj(Config):
    """No setting names this model's `mmproj`. Like one in a repository, it is left out if it cannot be used."""

    @property
    def requires_mmproj(self) -> bool:
        return False


def replica_settings(config: Config) -> AppConfig:
    """Return the settings of several models for a process with another working folder.

    Only those that were given are set, because they override the presets.
    """
    settings = {name: getattr(config, name) for name in config.model_fields_set & AppConfig.model_fields.keys()}
    settings |= {
        name: os.path.abspath(settings[name]) for name in ("models_dir", "models_preset") if settings.get(name)
    }
    return AppConfig.parse({"working_folder": os.getcwd()} | settings)


def read_catalog(config: AppConfig) -> list[CatalogEntry]:
    """Return the models by name. A fault in one model's section refuses only that model."""
    found = dict(_scan(Path(config.models_dir))) if config.models_dir else {}
    sections = read_sections(Path(config.models_preset)) if config.models_preset else {}
    shared = sections.pop(EVERY_MODEL, {})
    try:
        if any(f"--{name.replace('_', '-')}" in each for each in (shared, *sections.values()) for name in _KEYS):
            raise ConfigError("an API key here would protect nothing; give it to the server itself")
        parse_preset(shared)
    except ConfigError as error:
        raise ConfigError(f"{config.models_preset}: {error}") from None
    # A section may name its file with the suffix.
    sections = {stem if (stem := _GGUF_SUFFIX.sub("", name)) in found else name: sections[name] for name in sections}
    if not (names := sorted(found.keys() | sections.keys())):
        raise ConfigError(
            f"there is no model in {' or '.join(filter(None, [config.models_dir, config.models_preset]))}"
        )
    entries = [_entry(config, name, found.get(name), shared, sections.get(name, {})) for name in names]
    _check_aliases(entries)
    return entries


def _entry(server: AppConfig, name: str, found: _Found | None, shared: Section, own: Section) -> CatalogEntry:
    try:
        preset = parse_preset(shared, own)
        settings = preset.line.settings
        preset.line.ignored += [flag_of(each) for each in settings if each in _OF_THE_SERVER]
        settings = _with_command_line(settings, server)
        kind = Config if "mmproj" in settings else _WithFoundMmproj
        if "model" not in settings:
            settings = _with_files(settings, name, found)
        settings |= {key: _resolved(settings[key], server) for key in _PATHS if settings.get(key)}
        if settings.get("cache_disk"):
            settings["cache_disk"] = os.path.join(server.working_folder or "", _expanded(settings["cache_disk"]))
        config = kind.parse(settings | {"alias": name}, flag_of)
    except ConfigError as error:
        return CatalogEntry(name, None, str(error))
    return CatalogEntry(name, config, None, preset.aliases, preset.load_on_startup, preset.line.note)


def _with_command_line(preset: Mapping[str, Any], server: AppConfig) -> dict[str, Any]:
    """As in llama.cpp, the server's own flags override the file's."""
    given = {name: getattr(server, name) for name in server.model_fields_set - {"model", "alias"}}
    replaced = {name for group in ALTERNATIVES if not given.keys().isdisjoint(group) for name in group}
    settings = {name: value for name, value in preset.items() if name not in replaced} | given
    if "chat_template_kwargs" in preset.keys() & given.keys():
        settings["chat_template_kwargs"] = preset["chat_template_kwargs"] | (given["chat_template_kwargs"] or {})
    if preset.get("prefill_assistant") is False:  # Under llama-server, it is on without having been asked for.
        settings["prefill_assistant"] = False
    return {name: value for name, value in settings.items() if name not in _OF_THE_SERVER}


def _with_files(settings: Mapping[str, Any], name: str, found: _Found | None) -> dict[str, Any]:
    if not found:
        if not _REPOSITORY.fullmatch(name):
            raise ConfigError("its section has no `model`, and --models-dir has no model of that name")
        return {**settings, "model": name}
    companions = {key: str(path) for key, path in found.companions.items()}
    if settings.get("spec_type") in ("none", "ngram"):
        companions.pop("model_draft", None)
    if settings.get("no_mmproj"):
        companions.pop("mmproj", None)
    return {**companions, **settings, "model": str(found.model)}


def _resolved(path: object, server: AppConfig) -> object:
    """A relative path starts at the working folder, or else at the file's. A repository's name is left as it is."""
    for folder in (server.working_folder or "", os.path.dirname(server.models_preset or "")):
        if os.path.exists(candidate := os.path.join(folder, _expanded(path))):
            return os.path.abspath(candidate)
    return path


def _expanded(path: object) -> str:
    return re.sub(r"^~(?=/|$)", lambda _: str(user_home()), str(path))


def _scan(folder: Path) -> Iterator[tuple[str, _Found]]:
    """Yield each GGUF by its name, and each model in a folder below by that folder's name."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise ConfigError(f"--models-dir: cannot read {folder}: {error.strerror}") from None
    names = [name for name in names if _is_text(name) and not name.startswith(".")]
    for name in names:
        if os.path.isdir(folder / name):
            yield from _scan_subfolder(folder / name)
    yield from ((_GGUF_SUFFIX.sub("", name), _Found(folder / name)) for name in _ggufs(folder, names))


def _scan_subfolder(folder: Path) -> Iterator[tuple[str, _Found]]:
    try:
        names = sorted(filter(_is_text, os.listdir(folder)))
    except OSError:  # A disk's lost+found is such a folder.
        return
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        yield folder.name, _Found(folder)
        return
    drafters = [name for name in models_among(names) if _is_drafter(name)]
    models = _ggufs(folder, names)
    for name in models:
        beside = {"model_draft": next(iter(drafters), None), "mmproj": choose_projector(names, name)}
        companions = {key: folder / file for key, file in beside.items() if file}
        yield folder.name if len(models) == 1 else _GGUF_SUFFIX.sub("", name), _Found(folder / name, companions)


def _ggufs(folder: Path, names: Sequence[str]) -> list[str]:
    return [name for name in models_among(names) if not _is_drafter(name) and not os.path.isdir(folder / name)]


def _is_drafter(name: str) -> bool:
    return name.lower().startswith(tuple(DRAFTER_KEYWORDS.values()))


def _is_text(name: str) -> bool:
    """JSON cannot carry a name that is not UTF-8, and no setting may hold a line break."""
    return not re.search("[\n\r\ud800-\udfff]", name)


def _check_aliases(entries: Sequence[CatalogEntry]) -> None:
    owners = {entry.name: entry.name for entry in entries}
    for entry in entries:
        for alias in entry.aliases:
            if owners.setdefault(alias, entry.name) != entry.name:
                raise ConfigError(f"the alias {alias} names both {owners[alias]} and {entry.name}")
