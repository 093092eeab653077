"""An all-reduce of small tensors between one machine's GPUs, without NCCL. `csrc/all_reduce.cu` has the protocol."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import Protocol

import torch
from cuda.bindings import driver
from torch import Tensor

from tandem.kernels.runtime.launch import Kernel, Launcher, checked

_BLOCK_FLOATS, _MESSAGE_BYTES = 1024, 4608  # A message of bfloat16 is smaller.
# A block waits for the same block on the other ranks, so all blocks must be resident at once on any GPU.
_MAX_BLOCKS = 256
MAX_FLOATS = _MAX_BLOCKS * _BLOCK_FLOATS

_IPC_HANDLE_BYTES = 64


def mailbox_bytes(ranks: int) -> int:
    return _MAX_BLOCKS * 2 * (ranks - 1) * _MESSAGE_BYTES


class AllReduce:
    """Every rank must make the same calls in the same order, on one stream."""

    def __init__(self, launch: Launcher, rank: int, mailboxes: Sequence[int], sent_type: torch.dtype) -> None:
        """`mailboxes` has the address of each rank's mailbox on this device. Every part is rounded to `sent_type`."""
        self.launch, self._rank = launch, rank
        self._kernel = Kernel("all_reduce.cu", f"all_reduce<{len(mailboxes)}, {sent_type.itemsize}>", 4)
        self._mailboxes = torch.tensor(mailboxes, dtype=torch.int64, device=launch.device)
        self._rounds = torch.zeros(_MAX_BLOCKS, dtype=torch.int32, device=launch.device)
        self._failed = torch.zeros(1, dtype=torch.int32, device=launch.device)
        launch.load(self._kernel, "PPPPiiii")

    def __call__(self, tensor: Tensor, seconds: float, fatal: bool) -> Tensor:
        """Sum `tensor` in place. After a timeout of `seconds`, halt the device if `fatal`, or else set `failed`."""
        if not takes(tensor):
            raise ValueError(f"cannot all-reduce {tensor.numel()} values of {tensor.dtype}")
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self.launch(
            self._kernel,
            (-(-tensor.numel() // _BLOCK_FLOATS), 1, 1),
            *(tensor, self._mailboxes, self._rounds, self._failed),
            *(tensor.numel() // 4, self._rank, int(1000 * seconds), int(fatal)),
        )
        return tensor

    @property
    def failed(self) -> bool:
        """Whether a sum has timed out. Reading this synchronises with the device."""
        return bool(self._failed.item())


def takes(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and 0 < tensor.numel() <= MAX_FLOATS and tensor.numel() % 4 == 0


class Mailboxes(Protocol):
    """A mailbox is the buffer that the other ranks write to. This owns one rank's, and maps all the others."""

    def create(self, size: int) -> bytes:
        """Allocate this rank's zeroed mailbox, and return the name by which the other ranks open it."""

    def open(self, names: Sequence[bytes], rank: int) -> list[int]:
        """Map every rank's mailbox, and return their addresses."""

    def unlist(self) -> None:
        """Remove the mailbox's name. Call this once every rank has opened it."""

    def close(self) -> None:
        """Unmap the mailboxes. Call this once no rank's kernel uses them."""

    def free(self) -> None:
        """Free this rank's mailbox. Call this once every rank has closed."""


class PeerMailboxes:
    """Each mailbox is in its rank's GPU memory, which the others write through CUDA IPC."""

    def __init__(self) -> None:
        self._undo, self._allocation = contextlib.ExitStack(), contextlib.ExitStack()

    def create(self, size: int) -> bytes:
        self._own = checked(driver.cuMemAlloc(size))
        self._allocation.callback(driver.cuMemFree, self._own)
        checked(driver.cuMemsetD8(self._own, 0, size))
        torch.cuda.synchronize()
        handle = checked(driver.cuIpcGetMemHandle(self._own))
        return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def open(self, names: Sequence[bytes], rank: int) -> list[int]:
        return [int(self._own if i == rank else self._map(name)) for i, name in enumerate(names)]

    def unlist(self) -> None:
        pass

    def close(self) -> None:
        self._undo.close()

    def free(self) -> None:
        self._allocation.close()

    def _map(self, name: bytes) -> int:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), name, _IPC_HANDLE_BYTES)
        address = checked(
            driver.cuIpcOpenMemHandle(handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value)
        )
        self._undo.callback(driver.cuIpcCloseMemHandle, address)
        return int(address)


class HostMailboxes:
    """The mailboxes are in shared host memory that every rank pins. This serves GPUs without peer access."""

    def __init__(self) -> None:
        self._undo, self._listing = contextlib.ExitStack(), contextlib.ExitStack()

    def create(self, size: int) -> bytes:
        file = self._listing.enter_context(tempfile.NamedTemporaryFile(prefix="tandem-sum-", dir="/dev/shm"))  # noqa: SIM115
        os.posix_fallocate(file.fileno(), 0, size)  # A full /dev/shm fails here, rather than with a signal later.
        return os.fsencode(file.name)

    def open(self, names: Sequence[bytes], rank: int) -> list[int]:
        addresses = []
        for name in names:
            with open(name, "r+b") as file:
                memory = self._undo.enter_context(mmap.mmap(file.fileno(), 0))
            addresses.append(self._pin(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory)))
        return addresses

    def unlist(self) -> None:
        self._listing.close()

    def close(self) -> None:
        self._undo.close()

    def free(self) -> None:
        self.unlist()

    def _pin(self, address: int, size: int) -> int:
        checked(driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
        self._undo.callback(driver.cuMemHostUnregister, address)
        return int(checked(driver.cuMemHostGetDevicePointer(address, 0)))
