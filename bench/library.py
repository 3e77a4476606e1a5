"""Embeds through libtine in this process, as the Python peers do through their own libraries."""

import ctypes as c
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from programs import BUILD

DEVICES = {"cpu": 1, "cuda": 2}
QUANTIZE_INT8 = 1
INPUT_WORDS = 5  # a tine_input is five pointers and sizes, of which a text sets the first two


class Error(c.Structure):
    _fields_ = [("status", c.c_int), ("message", c.c_char * 1024)]


class LoadOptions(c.Structure):
    """The start of tine_load_options."""

    _fields_ = [
        ("size", c.c_size_t),
        ("device", c.c_int),
        ("threads", c.c_int32),
        ("context", c.c_int32),
        ("max_sequences", c.c_int32),
        ("prefill_chunk", c.c_int32),
        ("random_weights", c.c_bool),
        ("callbacks", c.c_void_p * 3),
        ("tuning", c.c_int),
        ("profile_folder", c.c_char_p),
        ("tuning_seconds", c.c_double),
        ("tuning_runs", c.c_int32 * 3),
        ("memory_bytes", c.c_int64),
        ("cache_bytes", c.c_int64),
        ("cache_entries", c.c_int32),
        ("quantize", c.c_int),
    ]


class BatchRequest(c.Structure):
    """The start of tine_batch_request."""

    _fields_ = [
        ("size", c.c_size_t),
        ("inputs", c.c_void_p),
        ("input_count", c.c_size_t),
        ("query", c.c_char_p),
        ("query_length", c.c_size_t),
        ("prompt_name", c.c_char_p),
        ("prompt", c.c_char_p),
        ("dimensions", c.c_int32),
        ("max_tokens", c.c_int32),
        ("truncate", c.c_bool),
    ]


class Results(c.Structure):
    _fields_ = [
        ("numbers", c.POINTER(c.c_float)),
        ("token_counts", c.POINTER(c.c_int32)),
        ("count", c.c_size_t),
        ("width", c.c_int32),
        ("failed_input", c.c_size_t),
    ]


class Embedder:
    """Loads as the program does, with start-up tuning, and lasts as long as the process."""

    def __init__(
        self, folder: Path, profiles: Path, device: str, threads: int, chunk: int, int8: bool
    ) -> None:
        self.library = c.CDLL(str(BUILD.resolve() / "libtine.so"))
        self.error = Error()
        self.model = c.c_void_p()
        options = LoadOptions()
        self.library.tine_load_options_init(c.byref(options), c.c_size_t(c.sizeof(options)))
        options.device = DEVICES[device]
        options.threads = threads
        options.prefill_chunk = chunk
        options.quantize = QUANTIZE_INT8 if int8 else 0
        options.profile_folder = os.fsencode(profiles)
        self.call("tine_model_load", c.byref(self.model), os.fsencode(folder), c.byref(options))

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self.library, name)(*arguments, c.byref(self.error)) != 0:
            raise RuntimeError(self.error.message.decode())

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        encoded = [text.encode() for text in texts]
        joined = b"".join(encoded)
        inputs: NDArray[np.uintp] = np.zeros((len(texts), INPUT_WORDS), np.uintp)
        inputs[:, 1] = [len(text) for text in encoded]
        inputs[:, 0] = inputs[:, 1].cumsum() - inputs[:, 1]
        inputs[:, 0] += np.frombuffer(joined, np.uint8).ctypes.data
        request = BatchRequest(c.sizeof(BatchRequest), inputs.ctypes.data, len(texts))
        request.truncate = True
        results = Results()
        self.call("tine_embed", c.byref(results), self.model, c.byref(request))
        numbers = c.string_at(results.numbers, results.count * results.width * c.sizeof(c.c_float))
        self.library.tine_results_free(c.byref(results))
        return np.frombuffer(numbers, np.float32).reshape(len(texts), -1)
