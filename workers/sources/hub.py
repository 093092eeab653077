"""Picks a model's files in a Hugging Face repository and downloads only those."""

import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import CacheNotFound, GatedRepoError, HfHubHTTPError

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.gguf_model import models_among, part_names
from tandem.workers.checkpoint.hf_config import translate_config
from tandem.workers.checkpoint.safetensors_model import INDEX_FILE, SINGLE_FILE, check_side_files, indexed_names
from tandem.workers.sources.opening import hf_types, no_weights

DEFAULT_QUANT = "Q4_K_M"

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_LISTING_SECONDS = 15

_log = logging.getLogger(__name__)


class RepositoryUnavailable(CheckpointError):
    """Neither the hub nor the cache can supply the repository."""


def fetch(repo: str, quant: str | None) -> Path:
    try:
        info = huggingface_hub.model_info(repo, timeout=_LISTING_SECONDS)
    except Exception as error:  # The hub's HTTP client, and so its errors' classes, change between releases.
        return _from_cache(repo, quant, error)

    def download(name: str) -> Path:
        if not huggingface_hub.try_to_load_from_cache(repo, name, revision=info.sha):
            print(f"Downloading {repo}/{name}", file=sys.stderr)  # The client draws its bar only on a terminal.
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=info.sha))
        except GatedRepoError as error:
            raise CheckpointError(
                f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
            ) from error
        except Exception as error:
            raise CheckpointError(f"downloading {name} from {repo} failed: {error}") from error

    return _gather(repo, quant, [each.rfilename for each in info.siblings or []], download)


def _from_cache(repo: str, quant: str | None, cause: Exception) -> Path:
    try:
        cached = [each for each in huggingface_hub.scan_cache_dir().repos if each.repo_type == "model"]
    except CacheNotFound:
        cached = []
    revisions = [revision for each in cached if each.repo_id == repo for revision in each.revisions]
    for revision in sorted(revisions, key=lambda each: each.last_modified, reverse=True):
        folder = revision.snapshot_path
        names = [each.file_path.relative_to(folder).as_posix() for each in revision.files]
        try:
            path = _gather(repo, quant, names, folder.joinpath)
        except CheckpointError:
            continue
        _log.warning("Hugging Face gave no listing of %s; using the cached %s", repo, path)
        return path
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        reason = f"Hugging Face has no repository {repo}, or it needs HF_TOKEN (HTTP {cause.response.status_code})"
    else:
        wanted = f"{repo}:{quant}" if quant else repo
        reason = f"the cache has no whole copy of {wanted}, and Hugging Face cannot be reached: {cause}"
    raise RepositoryUnavailable(reason) from cause


def _gather(repo: str, quant: str | None, names: list[str], get: Callable[[str], Path]) -> Path:
    """Get each of the model's files, and return the path that opens it."""

    def get_all(*wanted: str) -> Path:
        if missing := [name for name in wanted if name not in names]:
            raise CheckpointError(f"{repo} is missing {', '.join(missing)}")
        paths = [get(name) for name in wanted]
        return paths[0]

    ggufs = models_among(names)
    if not quant and not _tagged(ggufs, DEFAULT_QUANT) and (SINGLE_FILE in names or INDEX_FILE in names):
        config = get_all("config.json")
        translate_config(config, hf_types())  # An unsupported model is refused before its weights are downloaded.
        check_side_files(repo, names)
        weights = [SINGLE_FILE] if SINGLE_FILE in names else indexed_names(get_all(INDEX_FILE))
        get_all(*(name for name in _TEXT_FILES if name in names), *weights)
        return config.parent
    if not ggufs:
        raise CheckpointError(f"{repo} has no GGUF files, so no {quant}") if quant else no_weights(repo, names)
    return get_all(*part_names(_choose(repo, quant, ggufs)))


def _choose(repo: str, quant: str | None, ggufs: list[str]) -> str:
    if not quant and len(ggufs) == 1:
        return ggufs[0]
    quant = quant or DEFAULT_QUANT
    matches = _tagged(ggufs, quant)
    if not matches:
        raise CheckpointError(f"{repo} has no {quant} file; it has {', '.join(ggufs)}")
    # Of Model-Q4_K_M and Model-UD-Q4_K_M, the plain one is meant.
    plainest = [name for name in matches if all(_words(name) < _words(other) for other in matches if other != name)]
    if not plainest:
        raise CheckpointError(f"{repo} has several {quant} files; put one after the colon: {', '.join(matches)}")
    return plainest[0]


def _tagged(ggufs: list[str], quant: str) -> list[str]:
    """Return the files whose names hold this quantisation as a whole word, so F16 does not match BF16."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
    return [name for name in ggufs if pattern.search(name)]


def _words(name: str) -> set[str]:
    return set(re.split(r"[./-]", re.sub(r"-\d{5}-of-\d{5}", "", name.lower())))
