"""Routes flex_attention, by replacing the function's code.

So names imported earlier reach attnd too, and torch.compile, which caches by code, compiles anew."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from typing import Any

import torch
from torch._compile import _disable_dynamo

from . import _autograd, _decline, _fork
from ._error import Error
from ._op import split

_flex: Any = sys.modules["torch.nn.attention.flex_attention"]
_FUNCTION = _flex.flex_attention
_pytorchs = types.FunctionType(_FUNCTION.__code__, vars(_flex), None, _FUNCTION.__defaults__)
_PARAMETERS = inspect.signature(_FUNCTION).parameters
_KNOWN = (
    "query", "key", "value", "score_mod", "block_mask", "scale", "enable_gqa", "return_lse", "kernel_options",
    "return_aux",
)  # fmt: skip
_UNKNOWN = {name: each.default for name, each in _PARAMETERS.items() if name not in _KNOWN}
_TAKEN_TYPES = frozenset((*_autograd.PLAIN_TYPES, type(None)))


def _while_tracing(function: Any) -> Any:
    """torch.compiler.assume_constant_result, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


@_while_tracing
def _may_break_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx()
    is_whole = tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False)
    return not is_whole and tracer.output.is_root_tracer()


@_while_tracing
def _note(reason: str) -> bool:
    _decline.note(reason)
    return True


def _reason_in_arguments(call: dict[str, Any]) -> str | None:
    """torch.compile traces this, so that a call which stays with PyTorch stays in its graph."""
    if call["score_mod"] is not None and call["score_mod"] is not _flex._identity:
        return "flex_attention with a score_mod"
    if call["block_mask"] is None:
        return "flex_attention with no block mask"
    if call.get("return_aux") is not None and call["return_aux"].max_scores:
        return "flex_attention's max_scores"
    if (call["kernel_options"] or {}).get("BACKEND", "AUTO") != "AUTO":
        return "a kernel that the program names"
    for name, default in _UNKNOWN.items():
        if call[name] is not default:
            return f"the argument {name}"
    if torch.compiler.is_dynamo_compiling() and not _may_break_graph():
        return "flex_attention where torch.compile allows no graph break"
    return None


def _are_regular(call: dict[str, Any]) -> bool:
    """PyTorch has the errors for those that are wrong."""
    q, k, v, mask = call["query"], call["key"], call["value"], call["block_mask"]
    return bool(
        q.ndim == k.ndim == v.ndim == len(mask.shape) == 4
        and (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type))
        and k.shape[:2] == v.shape[:2]
        and k.shape[0] in (1, q.shape[0])
        and (call["enable_gqa"] or k.shape[1] == q.shape[1])
        and all(own in (1, size) for own, size in zip(mask.shape[:2], q.shape[:2], strict=True))
        and mask.shape[2:] == (q.shape[2], k.shape[2])
        and not (call["return_lse"] and call.get("return_aux"))
    )


def _reason_in_tensors(call: dict[str, Any], with_lse: bool) -> str | None:
    tensors = call["query"], call["key"], call["value"], None
    if _autograd.is_traced():
        return "flex_attention under export, a transform or a dispatch mode"
    if reason := _decline.for_kind(tensors, _TAKEN_TYPES) or _decline.for_size(tensors):
        return reason
    if not _are_regular(call):
        return "flex_attention on tensors whose shapes or types differ"
    if with_lse and torch.is_grad_enabled() and any(x.requires_grad for x in tensors[:3]):
        return "flex_attention's lse with gradients"
    return _decline.for_device(tensors[0])


def _attend(call: dict[str, Any], with_lse: bool) -> tuple[torch.Tensor, Any]:
    q, mask, masks = call["query"], call["block_mask"], _fork.load("_flex")
    k, v = (call[name].expand(len(q), -1, -1, -1) for name in ("key", "value"))
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        options = {"mask": masks.whole_mask(mask, *q.shape[:2])}
    else:
        options = masks.block_options(mask, *q.shape[:2])
    tensors, scalars = split({"q": q, "k": k, "v": v}, options | {"layout": "bhsd", "scale": call["scale"]})
    return _autograd.forward(tensors, scalars, with_lse)


@_disable_dynamo
def _result(call: dict[str, Any]) -> Any:
    """None if the call stays with PyTorch. The decorator does not import the compiler before the first."""
    request = call.get("return_aux")
    with_lse = call["return_lse"] or (request is not None and request.lse)
    reason = _reason_in_tensors(call, with_lse)
    if reason is None:
        try:
            out, lse = _attend(call, with_lse)
        except Error as error:
            reason = _decline.for_error(error)
        else:
            if request is not None:
                return out, _flex.AuxOutput(lse if with_lse else None)
            return (out, lse) if with_lse else out
    _decline.note(reason)
    return None


def _route(call: dict[str, Any]) -> Any:
    if reason := _reason_in_arguments(call):
        _note(reason)
    elif (result := _result(call)) is not None:
        return result
    return _pytorchs(**call)


def _forwarding_code() -> types.CodeType:
    """It has the function's own parameters, and runs among the globals of the function's module."""
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in _PARAMETERS.values()]
    call = ", ".join(f"{name!r}: {name}" for name in _PARAMETERS)
    scope: dict[str, Any] = {}
    exec(f"def flex_attention{inspect.Signature(bare)}: return _attnd_route({{{call}}})", scope)
    return scope["flex_attention"].__code__  # type: ignore[no-any-return]


_CODE = _forwarding_code()


def install(undo: contextlib.ExitStack) -> None:
    _flex._attnd_route = _route
    undo.callback(setattr, _FUNCTION, "__code__", _FUNCTION.__code__)
    _FUNCTION.__code__ = _CODE
