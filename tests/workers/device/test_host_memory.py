"""Tests of shared host memory."""

import pytest

from tandem.workers.device import host_memory


def test_shared_memory_is_attached_only_with_its_own_token():
    shared, address = host_memory.share(100)
    host_memory.attach(address)[7] = 3
    assert shared[7] == 3
    with pytest.raises(OSError, match="other memory"):
        host_memory.attach(address._replace(token=bytes(16)))
    with pytest.raises(OSError, match="not shared memory"):
        host_memory.attach(address._replace(path="/proc/self/exe"))
