"""Keeps temporary copies of remote files that hold only their headers, so that a plan needs no download.

A copy is a sparse file of the real size, which the ordinary readers open and check.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Self

from tandem.workers.checkpoint.gguf_header import header_is_cut

RangeReader = Callable[[int, int], tuple[bytes, int]]  # It returns a half-open range of bytes, and the file's size.

_FIRST_READ = 1 << 18
_MAX_SAFETENSORS_HEADER = 100_000_000


class HeaderCopies:
    """A context manager. It deletes the copies, and takes their folder out of any error's message."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            if error:
                error.args = tuple(
                    self.with_remote_names(each) if isinstance(each, str) else each for each in error.args
                )

    def with_remote_names(self, text: str) -> str:
        return text.replace(f"{self._folder}/", "") if self._folder else text

    def repository_of(self, path: Path) -> Path | None:
        """Return the folder of the repository that a copy belongs to, or None if the path is not a copy's."""
        if not self._folder or not path.is_relative_to(self._folder):
            return None
        return self._folder.joinpath(*path.relative_to(self._folder).parts[:2])

    def copy(self, name: str, read: RangeReader) -> Path:
        path = self._new_path(name)
        data, size = read(0, _FIRST_READ)
        while len(data) < (stop := min(_wanted_bytes(path, data), size)):
            if not (more := read(len(data), stop)[0]):
                raise OSError(f"the server sent only {len(data):,} of {size:,} bytes")
            data += more
        with path.open("wb") as file:
            file.write(data)
            file.truncate(size)
        return path

    def link(self, name: str, file: Path) -> Path:
        """Put a whole local file beside the copies."""
        path = self._new_path(name)
        path.symlink_to(file)
        return path

    def _new_path(self, name: str) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="tandem-headers-"))
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Writing through an earlier link would damage the cache.
        return path


def _wanted_bytes(path: Path, start: bytes) -> int:
    """A safetensors header states its length. A GGUF's does not, so twice as much is read until it is whole."""
    if path.suffix == ".safetensors":
        length = int.from_bytes(start[:8], "little")
        return 8 + length if length <= _MAX_SAFETENSORS_HEADER else 0
    return 2 * len(start) if header_is_cut(path, start) else 0
