"""llama.cpp's own samplers, called in its shared library. Only tests marked `external` may use them."""

import ctypes
import re
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

from support.oracles import llama_cpp

_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class _ModelParams(ctypes.Structure):
    """This is larger than `llama_model_params`, whose defaults are passed on unread."""

    _fields_ = (("opaque", c_int64 * 64),)


class LlamaSamplers:
    """Needs an installed llama.cpp, whose `lib` and `include` folders lie beside the folder of its binaries."""

    def __init__(self, model):
        prefix = llama_cpp.binary("llama-server").resolve().parents[1]
        self._library = ctypes.CDLL(str(prefix / "lib/libllama.so"))
        self._header = (prefix / "include/llama.h").read_text()
        self._call("llama_backend_init", None)
        params = self._call("llama_model_default_params", _ModelParams)
        loaded = self._call("llama_model_load_from_file", c_void_p, c_char_p(bytes(model)), params)
        self._vocab = c_void_p(self._call("llama_model_get_vocab", c_void_p, c_void_p(loaded)))

    def apply(self, fields, history, logits):
        """Return the logits that `fields.samplers` leave after this history, with -inf for a dropped token."""
        data = np.zeros(len(logits), _TOKEN_DATA)
        data["id"], data["logit"] = np.arange(len(logits)), logits
        candidates = _Candidates(data.ctypes.data, len(data), -1, False)
        for name in fields.samplers:
            sampler = c_void_p(self._make(name, fields, len(history)))
            for token in history:
                self._call("llama_sampler_accept", None, sampler, c_int32(token))
            self._call(
                "llama_sampler_apply", None, sampler, ctypes.cast(ctypes.byref(candidates), POINTER(_Candidates))
            )
            self._call("llama_sampler_free", None, sampler)
        first = (candidates.data - data.ctypes.data) // _TOKEN_DATA.itemsize
        kept, result = data[first : first + candidates.size], np.full(len(logits), -np.inf, np.float32)
        result[kept["id"]] = kept["logit"]
        return result

    def _make(self, name, f, length):
        keep, breakers = c_size_t(0), [each.encode() for each in f.dry_sequence_breakers]
        # Some versions take the length of the context too.
        context = [c_int32(length)] * bool(re.search(r"llama_sampler_init_dry\([^)]*n_ctx_train", self._header))
        window = c_int32(length if f.dry_penalty_last_n < 0 else f.dry_penalty_last_n)
        dry = (c_float(f.dry_multiplier), c_float(f.dry_base), c_int32(f.dry_allowed_length), window)
        penalties = map(c_float, (f.repeat_penalty, f.frequency_penalty, f.presence_penalty))
        function, *arguments = {
            "penalties": ("penalties", c_int32(f.repeat_last_n), *penalties),
            "dry": ("dry", self._vocab, *context, *dry, (c_char_p * len(breakers))(*breakers), c_size_t(len(breakers))),
            "top_k": ("top_k", c_int32(f.top_k)),
            "typ_p": ("typical", c_float(f.typical_p), keep),
            "top_p": ("top_p", c_float(f.top_p), keep),
            "min_p": ("min_p", c_float(f.min_p), keep),
            "xtc": ("xtc", c_float(f.xtc_probability), c_float(f.xtc_threshold), keep, c_uint32(1)),
            "infill": ("infill", self._vocab),
            "temperature": ("temp", c_float(f.temperature)),
        }[name]
        return self._call(f"llama_sampler_init_{function}", c_void_p, *arguments)

    def _call(self, name, result, *arguments):
        function = getattr(self._library, name)
        function.restype = result
        return function(*arguments)
