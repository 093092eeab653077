"""Tests of shared host memory."""

import mmap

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


@pytest.mark.parametrize("row_bytes", [4 << 20, 6880 * 64, 100 << 20, 1000004])
def test_memory_is_pinned_in_blocks_of_whole_rows_that_share_no_page(row_bytes):
    rows = host_memory.lazy_zeros((3 << 30) // row_bytes, row_bytes)
    blocks = host_memory.pinning_blocks(rows)
    assert len(blocks) > 2 and sum(map(len, blocks)) == len(rows)
    assert {block.data_ptr() % mmap.PAGESIZE for block in blocks} == {0}
