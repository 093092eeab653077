"""Reads a Serve config, and checks it and its files before `tandem deploy` replaces the running application.

The reading is strict. Serve itself silently drops unknown keys, such as a misplaced API key.
"""

import difflib
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from ray.serve.config import AutoscalingPolicy
from ray.serve.schema import ServeDeploySchema

from tandem.cluster.app import REPLICA, REVISION, parse_args
from tandem.cluster.config import AppConfig, ServerConfig
from tandem.cluster.config.key_variables import OTHERS, OWN, refuse_key_variables
from tandem.cluster.config.yaml_file import keys_with_anchors, read_yaml
from tandem.cluster.deployments.catalog import read_catalog
from tandem.cluster.deployments.router.deployment import ROUTER
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.chat_template import choose_template
from tandem.cluster.planning.generation_config import request_defaults
from tandem.workers.sources import ollama_store
from tandem.workers.sources.stamps import stamps_of

_FILES = ("chat_template_file", "api_key_file", "models_dir", "models_preset")
_MODELS = ("model", "model_draft", "mmproj")


def read_serve_config(path: str) -> dict[str, Any]:
    """Return the config as JSON values, with the proxy's host and port filled in. The default host is loopback."""
    config = read_yaml(path)
    try:
        ours = tandem_applications(config)
        anchored = keys_with_anchors(path) - ServeDeploySchema.model_fields.keys()
        config = {key: config[key] for key in config if key not in anchored}
        if unknown := next(_unknown_keys(config, ServeDeploySchema, ""), None):
            raise ConfigError(unknown)
        for application in ours:
            _check_application(application)
        options = config.get("http_options") or {}
        address = {name: options[name] for name in ("host", "port") if name in options}
        proxy = ServerConfig.parse({"model": "any", **address}, "http_options.{}".format)
        config["http_options"] = options | {"host": proxy.host, "port": proxy.port}
        return ServeDeploySchema.model_validate(config).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:  # Pydantic's message would quote the input, which may hold a secret.
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}".lstrip(": ") for each in error.errors())
        raise ConfigError(f"{path}: {'; '.join(problems)}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} is not a Serve config: it needs `applications`, each with an `import_path`"
        ) from None


def tandem_applications(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        each for each in config["applications"] if each["import_path"].replace(":", ".") == "tandem.cluster.app.build"
    ]


def refuse_fixed_changes(config: Mapping[str, Any], running: Mapping[str, Any]) -> None:
    """Refuse changes to the options that Serve reads only at startup. `running` is Serve's current state."""
    wanted = ServeDeploySchema.model_validate(config).model_dump(mode="json")
    pairs = {"proxy_location": (running.get("proxy_location") or wanted["proxy_location"], wanted["proxy_location"])}
    for group in ("http_options", "grpc_options"):
        for name, old in (running.get(group) or {}).items():
            pairs[f"{group}.{name}"] = old, wanted[group].get(name, old)
    if changed := [name for name, (old, new) in pairs.items() if old != new]:
        raise ConfigError(
            f"{' and '.join(changed)} cannot change while Serve runs, so nothing was changed. "
            "Run `tandem undeploy` first"
        )


def _check_application(application: Mapping[str, Any]) -> None:
    settings = parse_args(application.get("args") or {})
    environments = [application.get("runtime_env")]
    names = [REPLICA, ROUTER] if settings.replicas > 1 else [REPLICA]
    for deployment in application.get("deployments") or ():
        if deployment.get("name") not in names:
            raise ConfigError(f"deployments: none is named {deployment.get('name')!r}; choose from {', '.join(names)}")
        environments.append((deployment.get("ray_actor_options") or {}).get("runtime_env"))
    if not settings.api_key_file:
        refuse_key_variables("give api_key_file in args, or unset the variable")
        for variables in (each.get("env_vars") or {} for each in environments if each):
            if name := next(filter(variables.get, (OWN, *OTHERS)), None):
                raise ConfigError(f"{name} is set in env_vars, where it has no effect; give api_key_file in args")


def _unknown_keys(value: object, schema: type[BaseModel], place: str) -> Iterator[str]:
    """Yield an error message for each key that the schema lacks, at any depth."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                yield from _unknown_keys(item, schema, f"{place.removesuffix('.')}[{index}].")
    elif isinstance(value, dict):
        yield from _unknown_among(value, schema.model_fields, place)
        for name, field in schema.model_fields.items():
            inner = value.get(name)
            if name == "runtime_env" and isinstance(inner, dict):
                if not os.environ.get("RAY_RUNTIME_ENV_PLUGINS"):  # A plugin adds keys of its own.
                    yield from _unknown_among(inner, RuntimeEnv.known_fields, f"{place}{name}.")
                if isinstance(inner.get("config"), dict):
                    yield from _unknown_among(inner["config"], RuntimeEnvConfig.known_fields, f"{place}{name}.config.")
            # Serve declares the application's policy as a plain dict.
            elif model := AutoscalingPolicy if name == "autoscaling_policy" else _model_in(field.annotation):
                yield from _unknown_keys(inner, model, f"{place}{name}.")


def _unknown_among(keys: Collection[object], known: Collection[str], place: str) -> Iterator[str]:
    for key in map(str, keys):
        if key in known:
            continue
        if key.replace("-", "_") in AppConfig.model_fields.keys() | {"api_key"}:
            yield f"{place}{key}: Serve has no such key; Tandem's settings belong inside args"
        else:
            close = difflib.get_close_matches(key, known, n=1)
            yield f"{place}{key}: Serve has no such key" + (f". Did you mean {close[0]}?" if close else "")


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def checked_args(application: Mapping[str, Any]) -> dict[str, Any]:
    """Return the application's args, with absolute paths and a revision that changes whenever a file does."""
    given, runtime_env = application["args"], application.get("runtime_env") or {}
    config = parse_args(given)
    args = config.model_dump(mode="json", exclude_unset=True)
    # A replica's working directory is otherwise that of the command which started the cluster.
    names = [name for name in (*_MODELS, *_FILES) if args.get(name) and os.path.exists(args[name])]
    if "working_dir" not in runtime_env:
        args |= {name: str(Path(args[name]).absolute()) for name in names}
        if config.models_preset:
            args.setdefault("working_folder", os.getcwd())
        # The replica has another HOME, and may lack OLLAMA_MODELS.
        for name in (name for name in _MODELS if args.get(name) and name not in names):
            if manifest := ollama_store.find(args[name]):
                args |= {"alias": config.model_name, name: str(manifest)}
                names.append(name)
    models, sampling = [Path(args[name]) for name in names if name in _MODELS], []
    if os.path.isabs(config.generation_config):
        sampling.append(Path(config.generation_config))
    # With a working_dir or Hugging Face variables, only the replica can find the files.
    if "working_dir" not in runtime_env and not any(name.startswith("HF_") for name in runtime_env.get("env_vars", ())):
        models = _check_files(config)
    # The revision does not hash the key's contents, because Ray's API shows it.
    files = [os.stat(args[name]) for name in names if name in _FILES]
    changes = [(each.st_ino, each.st_mtime_ns, each.st_ctime_ns, each.st_size) for each in files]
    revision = repr((given.get(REVISION), sorted(stamps_of(models + sampling).items()), changes))
    return args | {REVISION: hashlib.sha256(revision.encode()).hexdigest()[:16]}


def _check_files(config: AppConfig) -> list[Path]:
    """Download missing models, run the replica's own checks, and return the checkpoints' paths."""
    from tandem.cluster.planning.models import Models  # It imports torch.

    config.read_api_key()
    config.check_cache_disk()
    config.check_log_files()
    if config.has_several_models:  # The replica opens each model when it is first asked for.
        read_catalog(config)
        return []
    models = Models(config)
    choose_template(config, *models.load_text())
    request_defaults(config, models.target.checkpoint)
    return [each.path for each in models.checkpoints]
