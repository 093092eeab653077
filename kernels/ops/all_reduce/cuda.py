"""Sums of small tensors over the ranks of one machine, without NCCL. `csrc/all_reduce.cu` has the protocol."""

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

_BLOCK_FLOATS, _LETTER_BYTES = 1024, 4608
# So few that all are resident on any card: a block waits for its twin on the other ranks.
_MOST_BLOCKS = 256
MAX_FLOATS = _MOST_BLOCKS * _BLOCK_FLOATS

_IPC_HANDLE_BYTES = 64


def mailbox_bytes(ranks: int) -> int:
    return _MOST_BLOCKS * 2 * (ranks - 1) * _LETTER_BYTES


class AllReduce:
    """Every rank must make the same calls in the same order, on one stream."""

    def __init__(self, launch: Launcher, rank: int, mailboxes: Sequence[int]) -> None:
        """`mailboxes` are the addresses, on this device, of each rank's."""
        self._launch, self._rank = launch, rank
        self._kernel = Kernel("all_reduce.cu", f"all_reduce<{len(mailboxes)}>", 4)
        self._mailboxes = torch.tensor(mailboxes, dtype=torch.int64, device=launch.device)
        self._turns = torch.zeros(_MOST_BLOCKS, dtype=torch.int32, device=launch.device)
        self._failed = torch.zeros(1, dtype=torch.int32, device=launch.device)
        launch.load(self._kernel, "PPPPiiii")

    def __call__(self, term: Tensor, seconds: float, fatal: bool) -> Tensor:
        """Overwrites `term`. After waiting `seconds` in vain it halts the device if `fatal`, or sets `failed`."""
        if not takes(term):
            raise ValueError(f"cannot add up {term.numel()} values of {term.dtype}")
        if not term.is_contiguous() or term.data_ptr() % 16:
            term = term.clone(memory_format=torch.contiguous_format)
        self._launch(
            self._kernel,
            (-(-term.numel() // _BLOCK_FLOATS), 1, 1),
            *(term, self._mailboxes, self._turns, self._failed),
            *(term.numel() // 4, self._rank, int(1000 * seconds), int(fatal)),
        )
        return term

    @property
    def failed(self) -> bool:
        """Waits for the device."""
        return bool(self._failed.item())


def takes(term: Tensor) -> bool:
    return term.dtype == torch.float32 and 0 < term.numel() <= MAX_FLOATS and term.numel() % 4 == 0


class Mailboxes(Protocol):
    """One rank's mailbox, zeroed, and its view of the others'."""

    def create(self, size: int) -> bytes:
        """The name by which the other ranks open it."""

    def open(self, names: Sequence[bytes], rank: int) -> list[int]:
        """Each rank's address."""

    def unlist(self) -> None:
        """No rank will open it any more."""

    def close(self) -> None:
        """No rank's kernel uses any of them any more."""

    def free(self) -> None:
        """Every rank has closed."""


class PeerMailboxes:
    """In each rank's own card, which the others write through peer access."""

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
    """In shared memory that every rank pins: for cards without peer access."""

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
