"""Lists a Hugging Face repository and downloads its files, or finds them in the cache when the hub is unreachable."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import CacheNotFound, GatedRepoError, HfHubHTTPError

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.progress import ProgressLines
from tandem.workers.sources.snapshot import Snapshot

_LISTING_SECONDS = 15

_Picked = TypeVar("_Picked")
_log = logging.getLogger(__name__)


class RepositoryUnavailable(CheckpointError):
    """Neither the hub nor the cache can supply the repository."""


def fetch(
    repo: str,
    tag: str | None,
    pick: Callable[[Snapshot], _Picked],
    headers: HeaderCopies | None,
    revision: str | None = None,
) -> _Picked:
    """Return what `pick` takes from the repository. With `headers`, no weights are downloaded."""
    try:
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_LISTING_SECONDS)
    except Exception as error:  # The hub's HTTP client, and so its errors' classes, change between releases.
        return _from_cache(repo, revision, tag, pick, error)

    def get(name: str) -> Path:
        try:
            if not headers:
                return _download(repo, info.sha, name)
            if name.lower().endswith((".gguf", ".safetensors")) and not _is_cached(repo, info.sha, name):
                return headers.copy(f"{repo}/{name}", partial(_read_range, repo, info.sha, name))
            return headers.link(f"{repo}/{name}", _download(repo, info.sha, name, quietly=True))
        except CheckpointError:
            raise
        except GatedRepoError as error:
            raise CheckpointError(
                f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
            ) from error
        except Exception as error:
            raise CheckpointError(f"downloading {name} from {repo} failed: {error}") from error

    return pick(Snapshot(repo, [each.rfilename for each in info.siblings or []], get))


def _is_cached(repo: str, revision: str | None, name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=revision), str)


def _download(repo: str, revision: str | None, name: str, quietly: bool = False) -> Path:
    if not quietly and not _is_cached(repo, revision, name):
        print(f"Downloading {repo}/{name}", file=sys.stderr, flush=True)
    progress = None if sys.stderr.isatty() else ProgressLines  # The client draws its bar only on a terminal.
    return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=progress))


def _read_range(repo: str, revision: str | None, name: str, start: int, stop: int) -> tuple[bytes, int]:
    """Return these bytes of a file, or fewer at its end, and the file's size."""
    headers = huggingface_hub.utils.build_hf_headers() | {
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    url = huggingface_hub.hf_hub_url(repo, name, revision=revision)
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        if response.status_code == 416 and not start:  # An empty file has no range.
            return b"", 0
        huggingface_hub.utils.hf_raise_for_status(response)
        if response.status_code == 206:
            first, size = start, int(response.headers["Content-Range"].rpartition("/")[2])
        else:  # A mirror may ignore the range. The connection is then closed as soon as the bytes have come.
            first, size = 0, int(response.headers["Content-Length"])
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if first + len(data) >= stop:
                break
    return bytes(data[start - first : stop - first]), size


def _from_cache(
    repo: str, pinned: str | None, tag: str | None, pick: Callable[[Snapshot], _Picked], cause: Exception
) -> _Picked:
    try:
        cached = [each for each in huggingface_hub.scan_cache_dir().repos if each.repo_type == "model"]
    except CacheNotFound:
        cached = []
    revisions = [revision for each in cached if each.repo_id == repo for revision in each.revisions]
    revisions = [each for each in revisions if not pinned or each.commit_hash.startswith(pinned) or pinned in each.refs]
    repo, refusals = f"{repo}@{pinned}" if pinned else repo, []
    for revision in sorted(revisions, key=lambda each: each.last_modified, reverse=True):
        folder = revision.snapshot_path
        names = [each.file_path.relative_to(folder).as_posix() for each in revision.files]
        try:
            picked = pick(Snapshot(repo, names, folder.joinpath))
        except CheckpointError as error:
            refusals.append(f" (in the cache, {error})")
            continue
        _log.warning("Hugging Face gave no listing of %s; using the copy in %s", repo, folder)
        return picked
    if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        reason = f"Hugging Face has no repository {repo}, or it needs HF_TOKEN (HTTP {cause.response.status_code})"
    else:
        wanted = f"{repo}:{tag}" if tag else repo
        reason = f"the cache has no whole copy of {wanted}, and Hugging Face cannot be reached: {cause}"
        reason += "".join(refusals[:1])
    raise RepositoryUnavailable(reason) from cause
