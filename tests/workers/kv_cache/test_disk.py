"""Tests of the prefix cache's files."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.workers.kv_cache import disk
from tandem.workers.kv_cache.disk import DiskCache

DATA = bytes(range(250)) * 4
FILE_BYTES = len(DATA) + 56


def write(cache, key, data=DATA):
    cache.write(key, [memoryview(data[:300]), memoryview(data[300:])])


def read(cache, key):
    buffer = bytearray(len(DATA))
    return bytes(buffer) if cache.read(key, [memoryview(buffer)]) else None


def files(folder):
    return [each for each in folder.rglob("*") if each.suffix in (".kv", ".tmp")]


def test_files_are_private_whatever_the_umask_and_the_folders_mode(tmp_path):
    previous = os.umask(0)
    try:
        (tmp_path / "tandem-prefix-cache").mkdir(0o777)
        write(cache := DiskCache(tmp_path, 1 << 20, b"model"), b"key")
    finally:
        os.umask(previous)
    assert read(cache, b"key") == DATA
    assert sorted(stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")) == [0o600, 0o600, 0o700]


def test_a_link_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "tandem-prefix-cache").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="link"):
        DiskCache(tmp_path, 1 << 20, b"model")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data[:500] + bytes(len(data) - 500),
        lambda data, other: data[:700] + bytes([data[700] ^ 1]) + data[701:],
        lambda data, other: data[:8] + b"\2" + data[9:],
        lambda data, other: other,
    ],
    ids=["empty", "cut", "torn", "one bit", "another version", "another key's file"],
)
def test_a_damaged_or_foreign_file_is_a_miss_and_is_then_replaced(tmp_path, damage):
    cache = DiskCache(tmp_path, 1 << 20, b"model")
    write(cache, b"key")
    write(cache, b"other")
    path = Path(cache._path(b"key"))
    path.write_bytes(damage(path.read_bytes(), Path(cache._path(b"other")).read_bytes()))
    assert read(cache, b"key") is None and b"key" not in cache
    write(cache, b"key")
    assert read(cache, b"key") == DATA


def test_another_identity_or_format_version_finds_nothing(tmp_path, monkeypatch):
    write(DiskCache(tmp_path, 1 << 20, b"model"), b"key")
    assert b"key" in DiskCache(tmp_path, 1 << 20, b"model") and b"key" not in DiskCache(tmp_path, 1 << 20, b"other")
    monkeypatch.setattr(disk, "FORMAT_VERSION", disk.FORMAT_VERSION + 1)
    assert b"key" not in DiskCache(tmp_path, 1 << 20, b"model")


def test_the_least_recently_used_files_go_first_and_the_users_own_stay(tmp_path):
    (tmp_path / "mine.kv").write_bytes(DATA)
    cache, keys = DiskCache(tmp_path, 10 * FILE_BYTES, b"model"), [b"%d" % i for i in range(11)]
    for age, key in enumerate(keys[:10]):
        write(cache, key)
        os.utime(cache._path(key), (age, age))
    read(cache, keys[0])
    write(cache, keys[10])
    assert [key for key in keys if key not in cache] == [keys[1]]
    DiskCache(tmp_path, 2 * FILE_BYTES, b"another model").trim()
    assert [key for key in keys if key in cache] == [keys[0], keys[10]] and (tmp_path / "mine.kv").exists()


def test_writers_that_share_a_folder_share_its_limit(tmp_path):
    def fill(name):
        cache = DiskCache(tmp_path, 20 * FILE_BYTES, name)
        for key in range(60):
            write(cache, b"%d" % key)
            with cache._locked_usage():
                assert len(files(tmp_path)) <= 20

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, [b"a", b"b", b"c", b"d"]))
    assert len(files(tmp_path)) >= 15


def test_a_disk_that_fills_during_a_write_costs_a_miss_and_one_warning(tmp_path, caplog):
    class Full(list):
        def __iter__(self):
            if files(tmp_path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().__iter__()

    cache = DiskCache(tmp_path, 1 << 20, b"model")
    for key in (b"a", b"b"):
        cache.write(key, Full([memoryview(DATA)]))
    assert not files(tmp_path) and ["No space left" in each for each in caplog.messages] == [True]


def test_a_nearly_full_disk_is_not_filled_further(tmp_path, monkeypatch):
    total, usage = 100 * FILE_BYTES, type(shutil.disk_usage(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(total, 0, (15 - len(files(tmp_path))) * FILE_BYTES))
    cache = DiskCache(tmp_path, 1 << 20, b"model")
    for key in range(30):
        write(cache, b"%d" % key)
    assert len(files(tmp_path)) == 10 and b"29" in cache


def test_a_writer_that_is_killed_leaves_a_miss_and_a_file_that_counts_towards_the_limit(tmp_path):
    program = (
        "import os, sys; from tandem.workers.kv_cache.disk import DiskCache\n"
        "DiskCache._header = lambda *_: os.kill(os.getpid(), 9)\n"
        "DiskCache(sys.argv[1], 1 << 20, b'model').write(b'key', [memoryview(bytes(1000))])"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    cache = DiskCache(tmp_path, FILE_BYTES, b"model")
    assert read(cache, b"key") is None and [each.suffix for each in files(tmp_path)] == [".tmp"]
    write(cache, b"key")
    assert read(cache, b"key") == DATA and [each.suffix for each in files(tmp_path)] == [".kv"]


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    write(cache := DiskCache(tmp_path / "cache", 1 << 20, b"model"), b"key")
    shutil.rmtree(tmp_path / "cache")
    assert read(cache, b"key") is None
    write(cache, b"key")
    assert read(cache, b"key") == DATA


def test_a_folder_that_cannot_be_made_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"--cache-disk: cannot use .*file.*: Not a directory"):
        Config(model="any", cache_disk=str(tmp_path / "file")).check_cache_disk()
