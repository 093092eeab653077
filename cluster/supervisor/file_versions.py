"""Pins a deployment to the model files that it started with, so that a restart never changes the model."""

from collections.abc import Sequence

import msgspec

from tandem.cluster.ray_compat import GcsStore
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.sources.fingerprint import fingerprint
from tandem.workers.sources.stamps import Stamps, stamps_of


class FileChanged(CheckpointError):
    """A model file differs from the one that the server started with."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"{path} has changed since the server started, so it is not loaded. "
            "To serve it, start the server again, run `tandem deploy` again, or change `revision` in the config's args"
        )


class FileVersions:
    """Compares file stamps with the first ones recorded for the same node. The methods block, and raise FileChanged."""

    def __init__(self, store: GcsStore) -> None:
        self._store = store
        self._first: dict[str, Stamps] = {}

    def check(self, node: str, found: Stamps) -> None:
        if node not in self._first:
            first = self._store.setdefault(node, msgspec.msgpack.encode(found))
            self._first[node] = msgspec.msgpack.decode(first, type=Stamps)
        expected = self._first[node]
        for name, (path, _) in (expected | found).items():
            if name not in expected or name not in found or expected[name][1] != found[name][1]:
                raise FileChanged(path)

    def check_replica(self, node: str, checkpoints: Sequence[Checkpoint]) -> None:
        """Check a starting replica's files. Copies of a file have other stamps, so nodes are compared by tensors."""
        self.check(node, stamps_of([each.path for each in checkpoints]))
        self.check("tensors", {str(at): (str(each.path), fingerprint(each)) for at, each in enumerate(checkpoints)})
