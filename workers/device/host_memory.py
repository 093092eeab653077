"""Shared host memory, which another process can map, and pinned host memory for asynchronous GPU copies."""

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
    """What another process on this machine needs to map a block of shared memory."""

    path: str
    size: int
    token: bytes  # It is stored after the data. On another machine, the path could name some other file.


def share(size: int) -> tuple[Tensor, Address]:
    """Allocate zeroed shared memory. It has no name in any file system, so it is freed with its last process."""
    descriptor, token = os.memfd_create("tandem"), secrets.token_bytes(_TOKEN_BYTES)
    os.pwrite(descriptor, token, size)
    shared = _mapped(descriptor, size)
    weakref.finalize(shared.untyped_storage(), os.close, descriptor)
    return shared, Address(f"/proc/{os.getpid()}/fd/{descriptor}", size, token)


def attach(address: Address) -> Tensor:
    """Map another process's shared memory, or raise OSError if this process cannot reach it."""
    if not os.readlink(address.path).startswith("/memfd:tandem"):
        raise OSError(f"{address.path} is not shared memory")
    with open(address.path, "r+b") as file:
        if os.pread(file.fileno(), _TOKEN_BYTES, address.size) != address.token:
            raise OSError(f"{address.path} is other memory than was shared")
        return _mapped(file.fileno(), address.size)


def pin(memory: Tensor, device: torch.device) -> Tensor:
    """Pin existing memory, since torch's allocator rounds up to a power of two. If that fails, copies block."""
    if device.type == "cuda" and memory.nbytes:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # This makes the device's context current.
        (status,) = driver.cuMemHostRegister(memory.data_ptr(), memory.nbytes, driver.CU_MEMHOSTREGISTER_PORTABLE)
        if status:
            log.warning("Host memory could not be pinned (%s), so copies to and from it will block.", status.name)
        else:
            weakref.finalize(memory.untyped_storage(), driver.cuMemHostUnregister, memory.data_ptr()).atexit = False
    return memory


def _mapped(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
