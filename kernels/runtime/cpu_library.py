"""Loads the compiled CPU kernels, and passes tensors to them through ctypes."""

import ctypes
import functools
import re
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_float, c_int64, c_void_p

import torch
from torch import Tensor, int32

from tandem.kernels.batch import Batch
from tandem.kernels.runtime.cpu_build import THIS_CPU, build

_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float, "d": c_double, "s": c_char_p, "b": c_bool, "": None}
_load = functools.cache(build)


class CpuLibrary:
    """The base class of the CPU operations. It owns the library and a thread pool."""

    # Each subclass lists its C functions as "name arguments>result", with one letter of `_TYPES` for each type.
    signatures = "open_pool i>p, close_pool p>"

    def __init__(self, threads: int, target: Sequence[str] = THIS_CPU) -> None:
        """`threads` includes the calling thread. `target` holds the compiler flags that choose the instructions."""
        if threads < 1:
            raise ValueError(f"CPU kernels need at least one thread, not {threads}.")
        self._library = _load(tuple(target))
        signatures = ", ".join(vars(base).get("signatures", "") for base in type(self).__mro__)
        for name, arguments, result in re.findall(r"(\w+) (\w+)>(\w?)", signatures):
            function = getattr(self._library, name)
            function.argtypes, function.restype = [_TYPES[each] for each in arguments], _TYPES[result]
        self._pool = self._library.open_pool(threads)
        # At exit, a daemon thread may still be inside a kernel.
        weakref.finalize(self, self._library.close_pool, self._pool).atexit = False


def c_struct(**fields: str) -> type[ctypes.Structure]:
    """Return a C struct. Each keyword is a letter of `_TYPES`, and lists the fields of that type."""
    layout = [(name, _TYPES[code]) for code, names in fields.items() for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": layout})


CBatch = c_struct(p="positions slots spans page_table", i="rows span_count slot_count pages_per_slot")


def address_of(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """Return the tensor's address after checking its type and shape, because the library trusts its pointers."""
    if tensor is None:
        return None
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"Expected a contiguous CPU tensor of {dtype} {list(shape)}, "
        f"not {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}."
    )


def c_batch(batch: Batch, tokens: int) -> object:
    """Return a pointer to the batch as a C struct."""
    spans, (slots, pages) = batch.spans.shape[0], batch.page_table.shape
    per_token = (address_of(each, int32, tokens) for each in (batch.positions, batch.slots))
    tables = address_of(batch.spans, int32, spans, 2), address_of(batch.page_table, int32, slots, pages)
    return ctypes.byref(CBatch(*per_token, *tables, tokens, spans, slots, pages))
