"""Helpers for the fuzz targets that read files."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.models import Models
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError

LARGEST_FILE = 1 << 30  # They are sparse: only headers are written.


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="fuzz-")


def empty_folder():
    folder = Path(_scratch().name) / "model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def write_sparse(path, start):
    path.write_bytes(start)
    os.truncate(path, LARGEST_FILE)


def plan_or_refuse(model, draft=None, spec_type=None):
    """Open and plan a model as a server does, without its tokenizer. Return whether it would be served."""
    config = Config(model=str(model), model_draft=draft and str(draft), spec_type=spec_type, ctx_size=1024)
    try:
        Models(config).plan([DeviceBudget("cuda:0", 8 << 30), DeviceBudget("cuda:1", 8 << 30)])
    except CheckpointError as error:
        assert str(model) in str(error) or (draft and str(draft) in str(error)), f"no file is named: {error}"
        return False
    except (ConfigError, PlanRefused):
        return False
    return True
