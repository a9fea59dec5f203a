"""KV caches that the daemon keeps on its device."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _abi, _array, _op, _sequence, _session
from ._error import InvalidError
from ._functions import expect_no_gradient, prepare_forward
from ._options import Array, ArrayT, Layout, Options
from ._run import run_on

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _make_sequence(function: Any, argument: Any) -> _sequence.Handle:
    def make(connection: _session.Connection) -> _sequence.Handle:
        return _sequence.Handle(connection, _abi.make(function, connection.client.handle, None, argument))

    return _session.current().use(make)


def _name_bytes(name: str) -> bytes:
    if "\0" in name:
        raise InvalidError("name: has a NUL in it")
    return name.encode()


class KVCache:
    """One sequence's keys and values for all of a model's layers. It starts empty and grows as needed.

    It lives on the device that `attnd.connect` chose, until it is closed or this process ends.
    `dtype` is how it is stored; float32 callers may use a 16-bit cache. Any caller may use "int8",
    "float8_e4m3fn" or "float8_e4m3fnuz", which keep a scale for each token and head.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any = "float16",
        *,
        head_dim_v: int | None = None,
    ) -> None:
        shape = _abi.SequenceShape(dtype=_array.dtype_code("dtype", dtype))
        sizes = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim, "head_dim_v": head_dim_v or 0}
        for name, size in sizes.items():
            _abi.assign(shape, name, size)
        self._adopt(_make_sequence(_abi.client().attnd_sequence_new, shape))

    def _adopt(self, sequence: _sequence.Handle) -> KVCache:
        shape = _abi.SequenceShape()
        sequence.library.attnd_sequence_get_shape(sequence.value, shape)
        self._held: _sequence.Handle | None = sequence
        self.layers: int = shape.layers
        self.kv_heads: int = shape.kv_heads
        self.head_dim: int = shape.head_dim
        self.head_dim_v: int = shape.head_dim_v
        self.dtype: str = next(word for word, code in _abi.DTYPES.items() if code == shape.dtype)
        return self

    def _handle(self) -> _sequence.Handle:
        sequence = self._held
        if sequence is None:
            raise InvalidError("the cache is closed")
        return sequence

    @classmethod
    def open(cls, name: str) -> KVCache:
        """A fork of the cache that one of this user's processes has published under `name`."""
        return cls.__new__(cls)._adopt(_make_sequence(_abi.client().attnd_sequence_open, _name_bytes(name)))

    def publish(self, name: str) -> None:
        """Lets this user's other processes open the cache as it is now, until it is closed."""
        self._handle().publish(_name_bytes(name))

    def fork(self) -> KVCache:
        """A copy that shares its memory with this one until either writes to it."""
        return self.__new__(type(self))._adopt(self._handle().fork())

    def length(self, layer: int = 0) -> int:
        """How many tokens a layer holds."""
        if not 0 <= layer < self.layers:
            raise InvalidError(f"layer: is {layer} but must be from 0 to {self.layers - 1}")
        length = ctypes.c_int64()
        self._handle().call(_abi.client().attnd_sequence_length, layer, length)
        return length.value

    def truncate(self, length: int) -> None:
        """Shortens every layer to at most `length` tokens."""
        if length < 0:
            raise InvalidError(f"length: is {length} but cannot be negative")
        self._handle().call(_abi.client().attnd_sequence_truncate, min(length, 2**63 - 1))

    def append(self, layer: int, k: Array, v: Array, *, layout: Layout = "bshd") -> None:
        """Adds k and v, [1, tokens, kv_heads, head_dim], to a layer without attending."""
        _run([self], "append", {"k_new": k, "v_new": v}, {"layer": layer, "layout": layout})

    def attend(
        self,
        layer: int,
        q: ArrayT,
        k: ArrayT | None = None,
        v: ArrayT | None = None,
        **options: Unpack[Options],
    ) -> ArrayT:
        """Appends k and v to a layer, if given, and attends to all of it. Each has a batch of 1."""
        return cached_attention([self], layer, q, k, v, **options)

    def close(self) -> None:
        self._held = None

    def __enter__(self) -> KVCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _memo: object) -> KVCache:
        return self.fork()

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache cannot be pickled; publish it, and open it in the other process")


def _run(caches: Sequence[KVCache], kind: str, tensors: _op.Tensors, scalars: _op.Scalars) -> None:
    expect_no_gradient(tensors, "a KVCache")
    handles = [cache._handle() for cache in caches]
    with _sequence.using(handles):
        _sequence.gather(handles)
        run_on(handles[0].connection, kind, tensors, scalars, [handle.value for handle in handles])


@overload
def cached_attention(
    caches: Sequence[KVCache],
    layer: int,
    q: ArrayT,
    k: ArrayT | None = None,
    v: ArrayT | None = None,
    *,
    out: ArrayT | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...


@overload
def cached_attention(
    caches: Sequence[KVCache],
    layer: int,
    q: ArrayT,
    k: ArrayT | None = None,
    v: ArrayT | None = None,
    *,
    out: ArrayT | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...


def cached_attention(
    caches: Sequence[KVCache],
    layer: int,
    q: Any,
    k: Any = None,
    v: Any = None,
    *,
    out: Any = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attnd.attention` over one layer of a cache for each sequence of the batch, after appending k and v."""
    if not caches:
        raise InvalidError("caches: there must be at least one")
    tensors, scalars = _op.split({"q": q, "k_new": k, "v_new": v}, options)
    prepare_forward(tensors, scalars, out, return_lse, caches[0].head_dim_v)
    _run(caches, "forward", tensors, scalars | {"layer": layer})
    return (tensors["out"], tensors["lse"]) if return_lse else tensors["out"]
