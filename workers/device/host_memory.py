"""Host memory that another process can map, or that a GPU can copy to and from without holding the host up."""

import logging
import mmap
import os
import secrets
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_TOKEN_BYTES = 16


class Address(NamedTuple):
    path: str
    size: int
    token: bytes  # follows the data; on another machine, the path would name some other file


def share(size: int) -> tuple[Tensor, Address]:
    """Zero bytes that have no name in any file system, and so end with their last process. Needs Linux."""
    descriptor, token = os.memfd_create("tandem"), secrets.token_bytes(_TOKEN_BYTES)
    os.pwrite(descriptor, token, size)
    shared = _mapped(descriptor, size)
    weakref.finalize(shared.untyped_storage(), os.close, descriptor)
    return shared, Address(f"/proc/{os.getpid()}/fd/{descriptor}", size, token)


def attach(address: Address) -> Tensor:
    """Raises OSError where this process cannot reach the memory."""
    if not os.readlink(address.path).startswith("/memfd:tandem"):
        raise OSError(f"{address.path} is not shared memory")
    with open(address.path, "r+b") as file:
        if os.pread(file.fileno(), _TOKEN_BYTES, address.size) != address.token:
            raise OSError(f"{address.path} is other memory than was shared")
        return _mapped(file.fileno(), address.size)


def pin(memory: Tensor, device: torch.device) -> Tensor:
    """Where the driver refuses, copies still work, but wait. torch's own pinned blocks are rounded up to twice this."""
    if device.type == "cuda" and memory.nbytes:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # makes its context current
        (status,) = driver.cuMemHostRegister(memory.data_ptr(), memory.nbytes, driver.CU_MEMHOSTREGISTER_PORTABLE)
        if status:
            log.warning("Host memory could not be pinned (%s), so copies to and from it wait.", status.name)
        else:
            weakref.finalize(memory.untyped_storage(), driver.cuMemHostUnregister, memory.data_ptr()).atexit = False
    return memory


def _mapped(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
