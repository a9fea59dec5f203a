"""The op's passes as functions, on NumPy arrays and PyTorch tensors alike."""

from __future__ import annotations

import math
import operator
import secrets
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from . import _array, _fork, _op, _results, _session
from ._error import InvalidError
from ._options import ArrayT, Layout, Options
from ._run import run

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike, NDArray
    from typing_extensions import Unpack


def prepare_forward(
    tensors: _op.Tensors, scalars: _op.Scalars, out: Any, with_lse: bool, width: int | None = None
) -> None:
    """Adds the results, and a seed if dropout has none."""
    for name, tensor in tensors.items():
        _array.expect_array(name, tensor)
    if scalars.get("dropout") and "rng_state" not in tensors:
        scalars.setdefault("seed", secrets.randbits(64))
    _array.note_write(out)
    tensors["out"] = _results.new_out(tensors, width) if out is None else out
    if with_lse:
        tensors["lse"] = _results.new_lse("q", tensors["q"], scalars)


def _with_block_table(options: Options, q: Any, k: Any) -> Options:
    if not _array.is_flex_mask(options.get("block_mask")):
        return options
    for name in ("partial_blocks", "block_q", "block_k"):
        if options.get(name) is not None:
            raise InvalidError(f"{name}: cannot be combined with a BlockMask")
    from ._flex import options_for

    return options | options_for(options["block_mask"], q, k, options.get("layout"))


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    k_new: ArrayT | None = None,
    v_new: ArrayT | None = None,
    out: ArrayT | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    k_new: ArrayT | None = None,
    v_new: ArrayT | None = None,
    out: ArrayT | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    k_new: Any = None,
    v_new: Any = None,
    out: Any = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """softmax(scale * q @ k.T) @ v, with any of `attnd.Options`. PyTorch can differentiate and compile it.

    q is [B, Sq, H, D], k is [B, Sk, Hk, D] and v is [B, Sk, Hk, Dv], where H is a multiple of Hk.

    k_new, v_new  are first written into k and v, after each sequence's `k_lengths` rows
    out           where the result goes: [B, Sq, H, Dv], of q's dtype or float32
    return_lse    also return the log of each row's softmax sum, float32 [B, H, Sq]; it has no gradient
    """
    is_tensor = _array.is_tensor(q)
    if is_tensor and not _array.is_compiling():
        shortcut = _fork.load("_shortcut")
        is_plain = k_new is v_new is out is None and not return_lse
        if is_plain and (result := shortcut.attend_with_options(q, k, v, options)) is not None:
            return result

    if q is None or k is None or v is None:
        raise TypeError("q, k and v: none of them may be None")
    arrays = {"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new}
    tensors, scalars = _op.split(arrays, _with_block_table(options, q, k))
    if is_tensor:
        from attnd._autograd import forward

        out, lse = forward(tensors, scalars, return_lse, out)
    else:
        prepare_forward(tensors, scalars, out, return_lse)
        run("forward", tensors, scalars)
        out, lse = tensors["out"], tensors.get("lse")
    return (out, lse) if return_lse else out


def attention_backward(
    dout: ArrayT, q: ArrayT, k: ArrayT, v: ArrayT, out: ArrayT, lse: ArrayT, **options: Unpack[Options]
) -> dict[str, ArrayT]:
    """The gradients of `attention` without autograd, given its options and results, and for dropout its seed.

    Returns "dq", "dk" and "dv", and "dbias" and "dsinks" if there is a bias or sinks.
    """
    tensors, scalars = _op.split({}, _with_block_table(options, q, k))
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout} | tensors
    _array.expect_together(tensors)
    _expect_seed(tensors, scalars)
    gradients = _results.new_gradients(tensors, with_dbias=True)
    run("backward", tensors | gradients, scalars)
    return gradients


def _expect_seed(tensors: _op.Tensors, scalars: _op.Scalars) -> None:
    if scalars.get("dropout") and "seed" not in scalars and "rng_state" not in tensors:
        raise InvalidError("seed: is missing; give the one that the forward pass had")


def expect_no_gradient(tensors: _op.Tensors, function: str) -> None:
    for name, tensor in tensors.items():
        if getattr(tensor, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise InvalidError(f"{name}: requires a gradient, but {function} has none; use torch.no_grad()")


def merge(
    a_out: ArrayT, a_lse: ArrayT, b_out: ArrayT, b_lse: ArrayT, *, layout: Layout = "bshd"
) -> tuple[ArrayT, ArrayT]:
    """Combines the (out, lse) of the same queries over two disjoint sets of keys. It has no gradient.

    A row that saw no key may have an lse of -inf, or of +inf as in flash-attention.
    """
    tensors, scalars = {"a_out": a_out, "a_lse": a_lse, "b_out": b_out, "b_lse": b_lse}, {"layout": layout}
    _array.expect_together(tensors)
    expect_no_gradient(tensors, "merge")
    for name in ("a_lse", "b_lse"):
        library: Any = sys.modules["torch"] if _array.is_tensor(tensors[name]) else np
        tensors[name] = library.nan_to_num(tensors[name], nan=math.nan, posinf=-math.inf, neginf=-math.inf)
    out, lse = _array.new_like(a_out), _results.new_lse("a_out", a_out, scalars)
    run("merge", tensors | {"out": out, "lse": lse}, scalars)
    return out, lse


def dropout_mask(keep: ArrayT, **options: Unpack[Options]) -> ArrayT:
    """Fills `keep`, bool [B, H, Sq, Sk], with True for each score that dropout keeps, and returns it.

    It takes the options for dropout, positions and packing.
    """
    tensors, scalars = _op.split({"keep": keep}, options)
    _expect_seed(tensors, scalars)
    run("dropout_mask", tensors, scalars)
    return keep


@overload
def empty(shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...


@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]: ...


def empty(shape: int | Sequence[int], dtype: Any = np.float32) -> Any:
    """An array in memory that the daemon shares, so that neither it nor a view of it is ever copied.

    A PyTorch dtype gives a tensor. Each array holds one file descriptor, and a forked child shares it.
    """
    lengths = [operator.index(length) for length in (shape if isinstance(shape, Sequence) else [shape])]
    if any(length < 0 for length in lengths):
        raise InvalidError(f"shape: {tuple(lengths)} has a negative length")
    torch = sys.modules.get("torch")
    if not (torch and isinstance(dtype, torch.dtype)):
        torch, dtype = None, np.dtype(dtype)
    _array.dtype_code("dtype", dtype)
    size = math.prod(lengths) * (
        torch.empty(0, dtype=dtype, device="cpu").element_size() if torch else dtype.itemsize
    )
    if size == 0:
        return (torch or np).empty(lengths, dtype=dtype)
    if size > sys.maxsize:
        raise InvalidError(f"shape: {tuple(lengths)} is too large")
    memory = np.asarray(_session.current().use(lambda connection: connection.host.allocate(size)))
    return (torch or np).frombuffer(memory, dtype=dtype).reshape(lengths)
