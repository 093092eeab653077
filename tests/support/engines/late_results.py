"""A CPU shard whose results are never ready early, so that it schedules a step ahead, as it does on a GPU."""

import contextlib

import pytest

from support.engines.engine import start_engine
from tandem.workers.actors import standalone
from tandem.workers.actors.shard import Shard
from tandem.workers.runner.transfers import Download


class _LateResultsShard(Shard):
    def load(self, progress=None):
        Download.done = lambda self: False
        super().load(progress)


@contextlib.contextmanager
def start_asynchronous_engine(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(standalone, "Shard", _LateResultsShard)
        engine = start_engine(model, **options)
    with engine:
        yield engine
