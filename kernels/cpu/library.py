"""The C interface of library.cpp."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_float, c_int64, c_void_p
from functools import cache

from tandem.kernels.cpu.build import build


def _fields(kind: type, names: str) -> Sequence[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Part(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "format data"), *_fields(c_int64, "rows columns row_bytes"), ("scale", c_float))


class Batch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "positions slots spans page_table"),
        *_fields(c_int64, "rows span_count slot_count pages_a_slot"),
    )


class Cache(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "pages heads size bits entry_bytes"))


class Heads(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "frequencies bias query_norm key_norm"),
        *_fields(c_int64, "queries pairs adjacent_pairs norms_values width"),
        *_fields(c_double, "magnitude epsilon"),
    )


class Closing(ctypes.Structure):
    _fields_ = _fields(c_void_p, "norm term_norms scale")


class DeltaHeads(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "convolution rates biases norm"),
        *_fields(c_int64, "keys values size taps"),
        ("epsilon", c_double),
    )


class DeltaState(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "matrices settled inputs keys updates decays"),
        *_fields(c_int64, "slots longest input_ring record_ring"),
    )


class Experts(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "gate gate_scales up up_scales down down_scales"),
        *_fields(c_int64, "first held"),
        *_fields(c_float, "slope cubic limit"),
    )


# Arguments > result, a letter each.
_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float, "s": c_char_p, "b": c_bool, "": None}
_SIGNATURES = {
    "open_pool": "i>p",
    "close_pool": "p>",
    "find_format": "s>p",
    "pack": "ppp>",
    "embed": "ppiip>",
    "linear": "ppipip>",
    "gated_linear": "pppifffp>",
    "add_norm": "ppppiifp>",
    "close_and_norm": "ppppppiiifp>",
    "rotate_and_store": "pppppp>b",
    "attend": "ppippfibip>b",
    "gate": "pppip>",
    "delta_rule": "pppppbp>b",
    "route": "pppiiipp>",
    "mix_experts": "pppppiip>",
    "add_gated": "pppppii>",
    "penalise_rows": "piipppppiii>b",
    "sample": "ppiipppppiip>b",
}


@cache
def load(target: tuple[str, ...]) -> ctypes.CDLL:
    library = build(target)
    for name, signature in _SIGNATURES.items():
        arguments, result = signature.split(">")
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[each] for each in arguments], _TYPES[result]
    return library
