"""A restart, or a replica's successor, refuses model files that have changed."""

import os
import re
import shutil

import pytest

from support.models.tiny import tiny_model
from tandem.cluster.supervisor.file_versions import FileChanged, FileVersions
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.sources.stamps import stamps_of

FILES = [
    "target-00001-of-00002.gguf",
    "target-00002-of-00002.gguf",
    "draft/config.json",
    "draft/tokenizer.json",
    "draft/model.safetensors.index.json",
    "draft/model-00002-of-00002.safetensors",
]


@pytest.fixture
def stamps(tmp_path):
    (tmp_path / "draft").mkdir()
    for name in FILES:
        (tmp_path / name).write_bytes(bytes(1 << 20))
        os.utime(tmp_path / name, (1, 1))
    return lambda: stamps_of([tmp_path / FILES[0], tmp_path / "draft"])


def edit_one_byte(path):
    path.write_bytes(bytes((1 << 20) - 1) + b"x")


def replace_keeping_the_time(path):
    edit_one_byte(new := path.with_name("new"))
    os.utime(new, (1, 1))
    new.replace(path)


def overwrite_keeping_the_time(path):
    path.write_bytes(b"x" * (1 << 20))
    os.utime(path, (1, 1))


@pytest.mark.parametrize("change", [edit_one_byte, replace_keeping_the_time, overwrite_keeping_the_time, os.remove])
@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_refused_by_name_in_this_replica_and_its_successor(tmp_path, stamps, name, change):
    versions = FileVersions(store := {})
    versions.check("node", stamps())
    change(tmp_path / name)
    for each in (versions, FileVersions(store)):
        with pytest.raises(FileChanged, match=re.escape(f"{tmp_path / name} has changed")):
            each.check("node", stamps())


def test_other_files_modes_and_links_do_not_count_as_changes(tmp_path, stamps):
    before = stamps()
    (tmp_path / "draft/README.md").touch()
    (tmp_path / FILES[0]).chmod(0o400)
    os.link(tmp_path / FILES[1], tmp_path / "link")
    assert stamps() == before and len(before) == len(FILES)


def test_a_replica_on_another_node_needs_a_copy_with_the_same_tensors(tmp_path):
    store, model = {}, tiny_model("llama").gguf
    FileVersions(store).check_replica("first", [open_checkpoint(model)])
    FileVersions(store).check_replica("second", [open_checkpoint(shutil.copy(model, tmp_path))])
    with pytest.raises(FileChanged):
        FileVersions(store).check_replica("third", [open_checkpoint(tiny_model("qwen3").gguf)])
