"""Holds a deployment to the model files that it started with, so that no restart changes the model."""

from collections.abc import Sequence

import msgspec

from tandem.cluster.process.kv_store import Records
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.sources.fingerprint import fingerprint
from tandem.workers.sources.stamps import Stamps, stamps_of


class FileChanged(CheckpointError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{path} has changed since the server started, so it is not loaded. "
            "To serve it, start the server again, run `tandem deploy` again, or change `revision` in the config's args"
        )


class FileVersions:
    """The first stamps from each node are the right ones. The methods block, and raise FileChanged."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._first: dict[str, Stamps] = {}

    def check(self, node: str, found: Stamps) -> None:
        if node not in self._first:
            first = self._records.setdefault(node, msgspec.msgpack.encode(found))
            self._first[node] = msgspec.msgpack.decode(first, type=Stamps)
        expected = self._first[node]
        for name, (path, _) in (expected | found).items():
            if name not in expected or name not in found or expected[name][1] != found[name][1]:
                raise FileChanged(path)

    def check_replica(self, node: str, checkpoints: Sequence[Checkpoint]) -> None:
        """Stamps differ between copies of a file, so replicas on different nodes are compared by their tensors."""
        self.check(node, stamps_of([each.path for each in checkpoints]))
        self.check("tensors", {str(at): (str(each.path), fingerprint(each)) for at, each in enumerate(checkpoints)})
