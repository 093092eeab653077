"""Small values that outlive a replica. Ray's key-value store holds them."""

from typing import Protocol


class Records(Protocol):
    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, value: bytes, /) -> None: ...

    def setdefault(self, key: str, value: bytes, /) -> bytes: ...


class RayRecords:
    """Every call blocks until Ray's GCS answers."""

    def __init__(self, scope: str) -> None:
        from ray.experimental import internal_kv

        self._store, self._prefix = internal_kv, f"tandem/{scope}/"

    def get(self, key: str) -> bytes | None:
        return self._store._internal_kv_get(self._prefix + key)

    def __setitem__(self, key: str, value: bytes) -> None:
        self._store._internal_kv_put(self._prefix + key, value)

    def setdefault(self, key: str, value: bytes) -> bytes:
        self._store._internal_kv_put(self._prefix + key, value, overwrite=False)
        return self.get(key) or value
