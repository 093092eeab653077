"""The prefix cache's files. Each holds one process's share of one page or one state snapshot.

Any number of processes may share a folder. The files are never synced, because the checksum finds a torn one.
"""

import errno
import fcntl
import hashlib
import logging
import os
import shutil
import stat
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TRIMMED_SHARE = 0.9  # A full folder is trimmed to this share of its limit, so that few writes have to list it.
# It holds the magic, the version, the file's name, the data's size and its CRC-32.
_HEADER = struct.Struct("<8sI32sQI")
_MAGIC = b"TANDEMKV"
_USAGE_FILE = "usage"
# The cache leaves the smaller of these two amounts free on its file system.
_MIN_FREE_BYTES, _MIN_FREE_SHARE = 1 << 30, 0.05


def open_folder(parent: str) -> Path:
    """Create the cache's private folder inside `parent`, and return it. Nothing outside it is ever deleted."""
    folder = Path(parent) / "tandem-prefix-cache"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "It is a link, or it belongs to another user", str(folder))
    folder.chmod(0o700)
    return folder


class DiskCache:
    """Maps keys to bytes, and deletes the least recently used files to stay within `max_bytes`.

    A file is found only under the `identity` that wrote it. The methods are thread-safe, and a failure is a miss.
    """

    def __init__(self, parent: str, max_bytes: int, identity: bytes) -> None:
        self._folder, self._max_bytes = open_folder(parent), max_bytes
        self._seed = hashlib.sha256(b"%d:%b" % (FORMAT_VERSION, identity)).digest()
        self._has_warned = False

    def __contains__(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def touch(self, key: bytes) -> bool:
        """Mark a file as recently used, and return whether it exists."""
        with suppress(OSError):
            os.utime(self._path(key))
            return True
        return False

    def read(self, key: bytes, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers from a file, and return whether it was intact. A damaged file is deleted."""
        path = self._path(key)
        with suppress(OSError):
            with open(path, "rb") as file:
                header = file.read(_HEADER.size)
                if all(file.readinto(each) == each.nbytes for each in buffers) and header == self._header(key, buffers):
                    self.touch(key)
                    return True
            os.unlink(path)
        return False

    def write(self, key: bytes, buffers: Sequence[memoryview]) -> None:
        """Write a file unless it exists. It gets its name only when it is complete."""
        if self.touch(key):
            return
        try:
            with self._new_file(_HEADER.size + sum(each.nbytes for each in buffers)) as temporary:
                with open(temporary, "r+b") as file:
                    file.writelines([self._header(key, buffers), *buffers])
                with self._locked_usage():  # A listing could miss a file that is renamed meanwhile.
                    os.replace(temporary, self._path(key))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("Some prefixes are not being saved in %s: %s", self._folder, error.strerror)

    def trim(self) -> None:
        """Measure the folder, and delete what exceeds the limit. The limit may be lower than in the last run."""
        with suppress(OSError), self._locked_usage() as usage:
            _write_count(usage, self._delete_oldest(self._max_bytes))

    def _name(self, key: bytes) -> bytes:
        return hashlib.sha256(self._seed + key).digest()

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{self._name(key).hex()}.kv"

    def _header(self, key: bytes, buffers: Sequence[memoryview]) -> bytes:
        checksum = 0
        for each in buffers:
            checksum = zlib.crc32(each, checksum)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, self._name(key), sum(each.nbytes for each in buffers), checksum)

    @contextmanager
    def _new_file(self, size: int) -> Iterator[str]:
        """Make room for a temporary file, and yield its path. It has its full size at once, so that it is counted."""
        with self._locked_usage() as usage:
            count, disk = os.pread(usage, 32, 0), shutil.disk_usage(self._folder)
            used = int(count) if count.isdigit() else self._delete_oldest(self._max_bytes)
            limit = min(self._max_bytes, used + disk.free - min(_MIN_FREE_BYTES, _MIN_FREE_SHARE * disk.total))
            if size > limit:
                raise OSError(errno.ENOSPC, "The disk is full, or --cache-disk-size is too small")
            if used + size > limit:
                used = self._delete_oldest(min(TRIMMED_SHARE * limit, limit - size))
            _write_count(usage, used + size)
            descriptor, temporary = tempfile.mkstemp(".tmp", dir=self._folder)
            with open(descriptor, "wb") as file:
                file.truncate(size)
        try:
            yield temporary
        except OSError:
            os.unlink(temporary)
            raise

    @contextmanager
    def _locked_usage(self) -> Iterator[int]:
        """Lock the file that counts the folder's bytes, and yield its descriptor. A crash leaves the count too high."""
        if not self._folder.exists():  # The user has cleared the cache.
            open_folder(str(self._folder.parent))
        descriptor = os.open(self._folder / _USAGE_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _delete_oldest(self, max_bytes: float) -> int:
        """Delete files until at most `max_bytes` remain, and return the bytes that do."""
        files = []
        for entry in os.scandir(self._folder):
            if entry.name.endswith((".kv", ".tmp")):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= max_bytes:
                break
            with suppress(OSError):
                os.unlink(path)
                used -= size
        return used


def _write_count(descriptor: int, count: int) -> None:
    os.pwrite(descriptor, b"%032d" % count, 0)
