"""attnd.h and attnd_direct.h for ctypes, and the native files in the package."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from . import _signals
from ._error import Error, InvalidError
from ._system import system

OK, INVALID, PENDING = 0, 1, 16
MAX_RANK = 8
PAGE_TOKENS, PAGE_ALIGNMENT, DIGEST_BYTES = 64, 256, 32
KINDS = {"forward": 0, "backward": 1, "merge": 2, "dropout_mask": 3, "append": 4}
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "bool": 4, "int32": 5, "int64": 6}
DTYPES |= {"int8": 7, "float8_e4m3fn": 8, "float8_e4m3fnuz": 9}
WORDS = {"layout": ("bshd", "bhsd"), "align": ("bottom-right", "top-left")}


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("size", c_uint32)] + [(name, kind) for kind, names in groups for name in names.split()]


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class Failure(Sized):
    _fields_ = _fields((c_int, "status"), (c_char * 504, "message"))

    def exception(self) -> Error:
        kind = InvalidError if self.status == INVALID else Error
        return kind(self.message.decode(errors="replace"), client().attnd_status_name(self.status).decode())


class Device(Sized):
    _fields_ = _fields(
        (c_bool, "shares_host_memory"),
        (c_uint64, "memory_bytes"),
        (c_char * 32, "name"),
        (c_char * 128, "model"),
        (c_char * 32, "arch pci_address"),
    )


class Tensor(Sized):
    _fields_ = _fields(
        (c_int, "dtype"),
        (c_uint32, "rank"),
        (c_int64 * MAX_RANK, "shape strides"),
        (c_void_p, "buffer"),
        (c_uint64, "offset"),
        (c_void_p, "data"),
    )


class Op(Sized):
    _fields_ = _fields(
        (c_int, "kind"),
        (c_void_p, "queue"),
        (c_uint64, "deadline_us"),
        (POINTER(Tensor), "q k v out lse stats bias mask alibi sinks cu_seqlens_q cu_seqlens_k"),
        (c_int64, "max_seqlen_q max_seqlen_k"),
        (c_int, "layout align"),
        (c_int64, "q_start k_start window_left window_right"),
        (c_float, "scale softcap"),
        (c_bool, "has_q_start has_k_start has_window_left has_window_right has_scale"),
        (c_bool, "causal deterministic profile"),
        (c_double, "dropout"),
        (c_uint64, "seed seed_offset"),
        (POINTER(Tensor), "rng_state keep dout dq dk dv dbias dsinks"),
        (POINTER(Tensor), "a_out a_lse a_stats b_out b_lse b_stats"),
        (POINTER(c_void_p), "sequences"),
        (c_uint32, "sequence_count layer"),
        (POINTER(Tensor), "k_new v_new k_lengths k_first block_table src dst"),
        (POINTER(Tensor), "block_mask partial_blocks"),
        (c_uint32, "block_q block_k"),
        (POINTER(Tensor), "k_scale v_scale"),
        (c_bool, "trust_tables"),
    )


class ClientOptions(Sized):
    _fields_ = _fields(
        (c_int, "priority"),
        (c_char_p, "device socket name"),
        (c_void_p, "keep_waiting context"),
        (c_bool, "reports_only"),
    )


class Import(Sized):
    _fields_ = _fields(
        (c_int, "fd"), (c_void_p, "ipc_handle"), (c_uint64, "bytes"), (c_char_p, "pci_address")
    )


class SequenceShape(Sized):
    _fields_ = _fields((c_int, "dtype"), (c_uint32, "layers kv_heads head_dim head_dim_v"))


class Model(Sized):
    _fields_ = _fields((c_uint8 * DIGEST_BYTES, "digest"), (c_char_p, "name"), (c_int64, "window"))


class PageLayout(Sized):
    _fields_ = _fields(
        (c_uint64, "bytes"), (c_int64, "k_row v_row"), (c_uint64, "v_offset k_scale_offset v_scale_offset")
    )


class Slab(Sized):
    _fields_ = _fields((c_int, "fd"), (c_uint64, "id bytes"), (c_void_p, "data"))


class DirectOptions(Sized):
    _fields_ = _fields((c_bool, "portable"), (c_char_p, "device hip_library"))


_MADE, _FAILURE = POINTER(c_void_p), POINTER(Failure)

# Each function's result, then its arguments.
_CLIENT: dict[str, tuple[Any, ...]] = {
    "attnd_version": (c_char_p,),
    "attnd_status_name": (c_char_p, c_int),
    "attnd_socket_path": (c_int, c_char_p, ctypes.c_size_t, _FAILURE),
    "attnd_connect": (c_int, POINTER(ClientOptions), _MADE, _FAILURE),
    "attnd_disconnect": (None, c_void_p),
    "attnd_queue_new": (c_int, c_void_p, c_char_p, c_int, _MADE, _FAILURE),
    "attnd_queue_free": (None, c_void_p),
    "attnd_queue_device": (c_int, c_void_p, c_void_p, POINTER(Device), _FAILURE),
    "attnd_buffer_new": (c_int, c_void_p, c_uint64, _MADE, _FAILURE),
    "attnd_buffer_import": (c_int, c_void_p, POINTER(Import), _MADE, _FAILURE),
    "attnd_buffer_data": (c_void_p, c_void_p),
    "attnd_buffer_free": (None, c_void_p),
    "attnd_submit": (c_int, c_void_p, POINTER(Op), _MADE, _FAILURE),
    "attnd_wait": (c_int, c_void_p, c_int, c_void_p, _FAILURE),
    "attnd_cancel": (None, c_void_p),
    "attnd_abandon": (None, c_void_p),
    "attnd_sequence_new": (c_int, c_void_p, c_void_p, POINTER(SequenceShape), _MADE, _FAILURE),
    "attnd_sequence_fork": (c_int, c_void_p, _MADE, _FAILURE),
    "attnd_sequence_publish": (c_int, c_void_p, c_char_p, _FAILURE),
    "attnd_sequence_open": (c_int, c_void_p, c_void_p, c_char_p, _MADE, _FAILURE),
    "attnd_sequence_truncate": (c_int, c_void_p, c_int64, _FAILURE),
    "attnd_sequence_length": (c_int, c_void_p, c_uint32, POINTER(c_int64), _FAILURE),
    "attnd_sequence_get_shape": (None, c_void_p, POINTER(SequenceShape)),
    "attnd_sequence_free": (None, c_void_p),
    "attnd_sequence_match": (
        *(c_int, c_void_p, c_void_p, POINTER(SequenceShape), POINTER(Model), c_void_p, c_int64),
        *(_MADE, POINTER(c_int64), _FAILURE),
    ),
    "attnd_sequence_reserve": (c_int, c_void_p, c_int64, c_void_p, _FAILURE),
    "attnd_sequence_seal": (c_int, c_void_p, c_int64, c_void_p, c_int64, _FAILURE),
    "attnd_sequence_read": (c_int, c_void_p, c_int64, c_int64, c_void_p, c_uint64, _FAILURE),
    "attnd_sequence_write": (c_int, c_void_p, c_int64, c_int64, c_void_p, c_uint64, _FAILURE),
    "attnd_sequence_get_layout": (None, c_void_p, POINTER(PageLayout)),
    "attnd_slab_open": (c_int, c_void_p, c_uint64, POINTER(POINTER(Slab)), _FAILURE),
    "attnd_slab_close": (None, POINTER(Slab)),
}
_DIRECT: dict[str, tuple[Any, ...]] = {
    "attnd_direct_open": (c_int, POINTER(DirectOptions), _MADE, _FAILURE),
    "attnd_direct_plan": (c_int, c_void_p, POINTER(Op), POINTER(c_uint64), _FAILURE),
    "attnd_direct_map": (c_int, c_void_p, POINTER(Slab), _MADE, _FAILURE),
    "attnd_direct_unmap": (None, c_void_p, c_void_p),
    "attnd_direct_checksum": (c_int, c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, _FAILURE),
    # Plain addresses are the quickest for ctypes to pass.
    "attnd_direct_launch": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_uint64, c_void_p),
}


def native_file(name: str) -> Path:
    path = Path(os.environ.get("ATTND_NATIVE_DIR") or system.NATIVE_FOLDER, name).absolute()
    if not path.exists():
        raise ImportError(
            f"{path} is missing; install attnd with pip, or set ATTND_NATIVE_DIR to client/python in a build"
        )
    return path


def program(name: str) -> Path:
    return native_file(name + system.PROGRAM_SUFFIX)


def _load(name: str, functions: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    library = ctypes.CDLL(str(native_file(name + system.LIBRARY_SUFFIX)))
    for symbol, (result, *arguments) in functions.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def client() -> ctypes.CDLL:
    return _load("libattnd", _CLIENT)


@functools.cache
def direct() -> ctypes.CDLL:
    return _load("libattnd-direct", _DIRECT)


def call(function: Any, *arguments: Any) -> None:
    """Calls a function whose last argument is an attnd_error, and raises what it reports."""
    failure = Failure()
    if _signals.call(function, *arguments, failure) != OK:
        raise failure.exception()


def make(function: Any, *arguments: Any) -> int:
    """Likewise for a function that gives a new handle."""
    handle = c_void_p()
    call(function, *arguments, handle)
    return handle.value or 0


def assign(struct: Sized, name: str, value: Any) -> None:
    """Sets a number, where ctypes alone would let one that does not fit wrap around."""
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name}: requires a gradient, but attnd has none for it")
    try:
        # ctypes takes anything for a bool.
        if isinstance(value, str | bytes):
            raise TypeError
        setattr(struct, name, value)
    except TypeError:
        raise TypeError(f"{name}: cannot be a {type(value).__name__}") from None
    stored = getattr(struct, name)
    if type(stored) is int and stored != value:
        raise InvalidError(f"{name}: {value} is out of range")
