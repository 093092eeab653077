"""Checks an application's files before `tandem deploy` replaces the running application."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tandem.cluster.app import REVISION, parse_args
from tandem.cluster.config import AppConfig
from tandem.cluster.planning.chat_template import choose_template
from tandem.cluster.planning.generation_config import request_defaults
from tandem.workers.sources import ollama_store
from tandem.workers.sources.stamps import stamps_of

_FILES = ("chat_template_file", "api_key_file")
_MODELS = ("model", "model_draft")


def checked_args(application: Mapping[str, Any]) -> dict[str, Any]:
    """Return the application's args, with absolute paths and a revision that changes whenever a file does."""
    given, runtime_env = application["args"], application.get("runtime_env") or {}
    config = parse_args(given)
    args = config.model_dump(mode="json", exclude_unset=True)
    # A replica's working directory is otherwise that of the command which started the cluster.
    names = [name for name in (*_MODELS, *_FILES) if args.get(name) and os.path.exists(args[name])]
    if "working_dir" not in runtime_env:
        args |= {name: str(Path(args[name]).absolute()) for name in names}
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
    models = Models(config)
    choose_template(config, *models.load_text())
    request_defaults(config, models.target.checkpoint)
    return [each.path for each in models.checkpoints]
