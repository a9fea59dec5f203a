"""The passes as torch.library ops, attnd::forward, attnd::backward and attnd::append, with their gradients.

PyTorch's dispatcher costs more than a launch, so a call that nothing traces bypasses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import _array, _flops, _results
from ._op import OPTION_TYPES, SCALAR_OPTIONS, Scalars, Tensors, appended_to, given
from ._releases import (
    HAS_CUSTOM_OPS,
    any_requires_grad,
    expect_custom_ops,
    get_autocast_dtype,
    is_autocast_enabled,
    is_compiling,
    is_jit_tracing,
)
from ._run import run

_FORWARD = ("q", "k", "v", *OPTION_TYPES)
_BACKWARD = ("dout", "out", "stats", *_FORWARD)
_APPEND = ("k", "v", "k_new", "v_new", *OPTION_TYPES)
# Programs that were exported with the first release pass only this many options.
_REQUIRED_OPTIONS = 26
_GRADIENTS = ("dq", "dk", "dv", "dbias", "dsinks")
_AUTOCAST = ("q", "k", "v", "k_new", "v_new", "bias")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _flatten(names: Sequence[str], tensors: Tensors, scalars: Scalars) -> list[Any]:
    """An op's arguments."""
    values = {**tensors, **scalars}
    for name in ("seed", "seed_offset"):
        if name in values:
            values[name] = (values[name] + 2**63) % 2**64 - 2**63
    return [values.get(name) for name in names]


def _unflatten(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Tensors, Scalars]:
    """The dispatcher leaves out arguments at the end that have their defaults."""
    values = given(names[: len(arguments)], arguments)
    scalars = {name: values.pop(name) for name in SCALAR_OPTIONS if name in values}
    return values, scalars


def _forward_results(tensors: Tensors, scalars: Scalars, with_lse: bool = True) -> Tensors:
    results = {"out": _results.new_out(tensors)}
    if with_lse:
        results["lse"] = _results.new_lse("q", tensors["q"], scalars)
    results["stats"] = _results.new_lse("q", tensors["q"], scalars, 2)
    return results


def _forward_fake(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_forward_results(*_unflatten(_FORWARD, arguments)).values())


def _forward_kernel(*arguments: Any) -> tuple[torch.Tensor, ...]:
    tensors, scalars = _unflatten(_FORWARD, arguments)
    results = _forward_results(tensors, scalars)
    run("forward", tensors | results, scalars)
    return tuple(results.values())


def _every_gradient(gradients: Tensors) -> tuple[torch.Tensor, ...]:
    """An op cannot return None, so a gradient that is not wanted is empty."""
    return tuple(
        gradients[name] if name in gradients else gradients["dq"].new_empty(0) for name in _GRADIENTS
    )


def _backward_fake(with_dbias: bool, *arguments: Any) -> tuple[torch.Tensor, ...]:
    return _every_gradient(_results.new_gradients(_unflatten(_BACKWARD, arguments)[0], with_dbias))


def run_backward(with_dbias: bool, tensors: Tensors, scalars: Scalars) -> Tensors:
    gradients = _results.new_gradients(tensors, with_dbias)
    if torch.are_deterministic_algorithms_enabled():
        scalars = scalars | {"deterministic": True}
    # The gradient of a sum is one number expanded, which the fastest kernels cannot load.
    if tensors["dout"].stride(-1) != 1:
        tensors = tensors | {"dout": tensors["dout"].contiguous()}
    run("backward", tensors | gradients, scalars)
    return gradients


def _backward_kernel(with_dbias: bool, *arguments: Any) -> tuple[torch.Tensor, ...]:
    return _every_gradient(run_backward(with_dbias, *_unflatten(_BACKWARD, arguments)))


def _append_kernel(*arguments: Any) -> None:
    run("append", *_unflatten(_APPEND, arguments))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    out, lse, stats = output
    ctx.mark_non_differentiable(lse, stats)
    ctx.set_materialize_grads(False)
    tensors, ctx.scalars = _unflatten(_FORWARD, inputs)
    ctx.save_for_backward(out, stats, *tensors.values())
    ctx.names = tuple(tensors)


def input_gradients(
    names: Sequence[str], needs: Sequence[bool], values: Sequence[Any], scalars: Scalars
) -> list[torch.Tensor | None]:
    """The gradient of each named input that needs one. `values` are dout, out, stats and those inputs."""
    wanted, dout = dict(zip(names, needs, strict=False)), values[0]
    if wanted.get("alibi"):
        raise NotImplementedError("alibi: attnd has no gradient for the slopes; detach them")
    if "k_scale" in names:
        raise NotImplementedError("k_scale: attnd has no backward pass over an 8-bit cache")
    if dout is None:
        return [None] * len(names)
    tensors = given(("dout", "out", "stats", *names), values)
    with_dbias = wanted.get("bias", False)
    # With is_grads_batched, dout stands for several tensors and has no memory of its own.
    if _are_real(tensors) and not _are_recorded(tensors) and torch._C._has_storage(dout):
        gradients = run_backward(with_dbias, tensors, scalars)
    else:
        expect_custom_ops("a backward pass that is traced or recorded")
        _add_flop_formulas()
        op = _TransformedBackward.apply if _is_transformed() else torch.ops.attnd.backward.default
        gradients = given(_GRADIENTS, op(with_dbias, *_flatten(_BACKWARD, tensors, scalars)))
    return [gradients.get("d" + name) if wanted.get(name) else None for name in names]


def _differentiate(ctx: Any, dout: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
    needs = dict(zip(_FORWARD, ctx.needs_input_grad, strict=False))
    values = (dout, *ctx.saved_tensors)
    gradients = given(
        ctx.names, input_gradients(ctx.names, [needs[name] for name in ctx.names], values, ctx.scalars)
    )
    return tuple(gradients.get(name) for name in needs)


def _refuse_second_derivative(*_: Any, **__: Any) -> None:
    raise NotImplementedError("attnd has no second derivative")


def _refuse_forward_mode(*_: Any, **__: Any) -> None:
    raise NotImplementedError("attnd has no forward-mode derivative")


def _define(name: str, first: str, returns: str, kernel: Any, fake: Any, **kinds: str) -> None:
    options = [f"{kinds.get(option, kind)}? {option}" for option, kind in OPTION_TYPES.items()]
    options[_REQUIRED_OPTIONS:] = [option + "=None" for option in options[_REQUIRED_OPTIONS:]]
    # Results take the order of their axes from the inputs, so a compiler must keep that.
    tags = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
    torch.library.define(f"attnd::{name}", f"({first}, {', '.join(options)}) -> {returns}", tags=tags)
    torch.library.impl(f"attnd::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"attnd::{name}", fake)


_FLOP_FORMULAS: dict[Any, Any] = {}


def _define_ops() -> None:
    _define(
        "forward", "Tensor q, Tensor k, Tensor v", "(Tensor, Tensor, Tensor)", _forward_kernel, _forward_fake
    )
    _define(
        "backward",
        "bool with_dbias, Tensor dout, Tensor out, Tensor stats, Tensor q, Tensor k, Tensor v",
        "(Tensor, Tensor, Tensor, Tensor, Tensor)",
        _backward_kernel,
        _backward_fake,
    )
    append = ("Tensor(a!) k, Tensor(b!) v, Tensor k_new, Tensor v_new", "()", _append_kernel, lambda *_: None)
    _define("append", *append)
    _define("append_with_scales", *append, k_scale="Tensor(c!)", v_scale="Tensor(d!)")
    torch.library.register_autograd("attnd::forward", _differentiate, setup_context=_save)
    torch.library.register_autograd("attnd::backward", _refuse_second_derivative)
    _FLOP_FORMULAS.update(
        {
            torch.ops.attnd.forward: lambda *arguments, **_: _flops.forward(*_unflatten(_FORWARD, arguments)),
            torch.ops.attnd.backward: lambda _, *arguments, **__: _flops.backward(
                *_unflatten(_BACKWARD, arguments)
            ),
        }
    )


if HAS_CUSTOM_OPS:
    _define_ops()


def flop_formulas(mode: Any) -> dict[Any, Any] | None:
    """The table of formulas of a dispatch mode that counts FLOPs, or else None."""
    return getattr(getattr(mode, "counter", mode), "flop_registry", None)


def _add_flop_formulas() -> None:
    """Adds them to the open counters. Registering them at import would import Triton into every program."""
    if is_compiling():
        return
    for mode in _get_current_dispatch_mode_stack():
        if (formulas := flop_formulas(mode)) is not None:
            formulas.update(_FLOP_FORMULAS | formulas)


class _Recorded(torch.autograd.Function):
    """attnd::forward for autograd alone. Each argument costs time, so `inputs` are just `tensors`' values."""

    @staticmethod
    def forward(ctx: Any, tensors: Tensors, scalars: Scalars, with_lse: bool, *inputs: Any) -> Any:
        results = _forward_results(tensors, scalars, with_lse)
        run("forward", tensors | results, scalars)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results["out"], results["stats"], *inputs)
        ctx.names, ctx.scalars = tuple(tensors), scalars
        if not with_lse:
            return results["out"]
        ctx.mark_non_differentiable(results["lse"])
        return results["out"], results["lse"]

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
        values = (dout, *ctx.saved_tensors)
        return None, None, None, *input_gradients(ctx.names, ctx.needs_input_grad[3:], values, ctx.scalars)


class _Transformed(torch.autograd.Function):
    """attnd::forward for torch.func, which cannot use an op's own gradient and takes its tangent for zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.attnd.forward.default(*arguments)

    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)
    jvp = staticmethod(_refuse_forward_mode)


class _AtOneLevel(torch.autograd.function._SingleLevelFunction):
    """The same within a kernel of the dispatcher, where torch.func has already begun on a level of `grad`."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.attnd.forward.default(*arguments)

    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)


def _apply_transformed(*arguments: Any) -> Any:
    front = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode
    if is_compiling() or not torch._C._dispatch_tls_is_dispatch_key_excluded(front):
        return _Transformed.apply(*arguments)
    with enable_single_level_autograd_function():
        return _AtOneLevel.apply(*arguments)  # type: ignore[attr-defined]


class _TransformedBackward(torch.autograd.Function):
    """attnd::backward likewise."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.attnd.backward.default(*arguments)

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None:
        pass

    backward = staticmethod(_refuse_second_derivative)
    jvp = staticmethod(_refuse_forward_mode)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _is_transformed() -> bool:
    if is_in_forward_mode():
        return True
    return not is_compiling() and bool(torch._C._are_functorch_transforms_active())


def is_traced() -> bool:
    """Whether a compiler, a transform or a mode needs to see each op."""
    return bool(
        is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def _are_real(tensors: Tensors) -> bool:
    """Whether their memory holds their values. That of `z.conj().imag` has the other sign."""
    if is_traced():
        return False
    for tensor in tensors.values():
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
            return False
    return not tensors["q"].is_meta


def _are_recorded(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and bool(any_requires_grad(*tensors.values()))


def autocast(tensors: Tensors) -> None:
    """Casts as PyTorch's attention does. A float cache sets the type, and an fp32 bias keeps its range."""
    device = tensors["q"].device.type
    if device not in ("cpu", "cuda") or not is_autocast_enabled(device):
        return
    sets_type = "k_lengths" in tensors and "k_scale" not in tensors
    dtype = tensors["k"].dtype if sets_type else get_autocast_dtype(device)
    for name in _AUTOCAST:
        tensor = tensors.get(name)
        if not isinstance(tensor, torch.Tensor) or (name == "v" and "k_lengths" in tensors):
            continue
        if tensor.dtype in (torch.float16, torch.bfloat16) or (
            tensor.dtype == torch.float32 and name != "bias"
        ):
            tensors[name] = tensor.to(dtype)


def new_rng_state(like: torch.Tensor) -> torch.Tensor:
    """A seed from the device's generator. As a tensor, it is new in each replay of a graph."""
    return torch.randint(2**62, (2,), device=like.device)


def draw_rng_state(tensors: Tensors, scalars: Scalars) -> None:
    if "seed" not in scalars and "rng_state" not in tensors:
        tensors["rng_state"] = new_rng_state(tensors["q"])


def _append_separately(tensors: Tensors, scalars: Scalars) -> None:
    """Appends with an op of its own, so that the forward op has no side effects."""
    taken = ("k", "v", "k_new", "v_new", "cu_seqlens_q", "k_lengths", "block_table", "k_scale", "v_scale")
    op = "append_with_scales" if "k_scale" in appended_to(tensors) else "append"
    append = getattr(torch.ops.attnd, op).default if HAS_CUSTOM_OPS else _append_kernel
    append(
        *_flatten(
            _APPEND,
            {name: tensors[name].detach() for name in taken if name in tensors},
            {name: scalars[name] for name in ("layout", "max_seqlen_q", "max_seqlen_k") if name in scalars},
        )
    )
    if "cu_seqlens_q" in tensors:
        added = tensors["cu_seqlens_q"].diff()
    else:
        added = tensors["k_new"].shape[2 if scalars.get("layout") == "bhsd" else 1]
    tensors["k_lengths"] = tensors["k_lengths"] + added
    del tensors["k_new"], tensors["v_new"]


def _expect_tensors(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: is a {type(tensor).__name__} but q is a PyTorch tensor")


def forward(
    tensors: Tensors,
    scalars: Scalars,
    with_lse: bool = False,
    out: torch.Tensor | None = None,
    *,
    casts: bool = True,
) -> tuple[torch.Tensor, Any]:
    """The forward pass on PyTorch's tensors: out, and lse if asked. It may change the two dicts."""
    if casts and (is_compiling() or torch._C._is_any_autocast_enabled()):
        autocast(tensors)
    if scalars.get("dropout"):
        draw_rng_state(tensors, scalars)
    are_real = _are_real(tensors)
    if are_real and not _are_recorded(tensors):
        _array.note_write(out)
        for name in appended_to(tensors):
            _array.note_write(tensors[name])
        tensors["out"] = out = _results.new_out(tensors) if out is None else out
        if with_lse:
            tensors["lse"] = _results.new_lse("q", tensors["q"], scalars)
        run("forward", tensors, scalars)
        return out, tensors.get("lse")

    if not are_real:
        _expect_tensors(tensors)
        expect_custom_ops("compiling, tracing or a tensor subclass")
    if "k_new" in tensors or "v_new" in tensors:
        _append_separately(tensors, scalars)
    if are_real:
        results = _Recorded.apply(tensors, scalars, with_lse, *tensors.values())
        result, lse = results if with_lse else (results, None)
    else:
        _add_flop_formulas()
        op = _apply_transformed if _is_transformed() else torch.ops.attnd.forward.default
        result, lse, _ = op(*_flatten(_FORWARD, tensors, scalars))
    return result if out is None else out.copy_(result), lse
