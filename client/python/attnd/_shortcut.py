"""The commonest calls in direct mode, in as few steps of Python as they take: one dense result of q's shape,
with gradients for q, k and v at most.

A public function offers its arguments here before it looks at them. If it has made the same call before, the
plan is launched at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _results, _session
from ._autograd import PLAIN_TYPES, is_traced
from ._counts import count_served
from ._direct import ALIGNMENT, Plan, thread
from ._op import SCALAR_OPTIONS, Scalars, Tensors, split
from ._releases import get_autocast_dtype

_REPEATABLE = frozenset(SCALAR_OPTIONS) - {"dropout"}


def attend(
    q: Any, k: Any, v: Any, others: Tensors | None, translate: Callable[..., Scalars | None], *arguments: Any
) -> Tensor | None:
    """The result, or None if the call must take the general path. `others` are options such as the mask.

    `translate(q, k, v, *arguments)` gives the op's scalars, or None if the tensors need rearranging."""
    if is_traced() or not (type(q) is type(k) is type(v) is Tensor and q.is_cuda):
        return None
    if q.is_neg() or k.is_neg() or v.is_neg() or not _session.current().direct:
        return None
    if torch._C._is_any_autocast_enabled() and not (
        q.dtype == k.dtype == v.dtype == get_autocast_dtype("cuda") and "bias" not in (others or ())
    ):
        return None

    is_recorded = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    addresses = [q.data_ptr(), k.data_ptr(), v.data_ptr()]
    # `kind` stays the same as a decoder's cache grows.
    kind: tuple[Any, ...] = (
        translate, arguments, is_recorded, q.shape, q.stride(), addresses[0] % ALIGNMENT,
        q.dtype, k.dtype, v.dtype, q.get_device(), k.get_device(), v.get_device(),
    )  # fmt: skip
    sizes: tuple[Any, ...] = (
        k.shape, k.stride(), addresses[1] % ALIGNMENT, v.shape, v.stride(), addresses[2] % ALIGNMENT,
    )  # fmt: skip
    if others:
        for name, x in others.items():
            if type(x) not in PLAIN_TYPES or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                return None
            addresses.append(x.data_ptr())
            kind += name, x.dtype, x.get_device()
            sizes += x.shape, x.stride(), addresses[-1] % ALIGNMENT

    plan = thread.plans.get((kind, sizes))
    if plan is None:
        scalars = translate(q, k, v, *arguments)
        if scalars is None or q.stride()[-1:] != (1,) or q.shape[-1:] != v.shape[-1:]:
            return None
        plan = _make_plan(kind, sizes, {"q": q, "k": k, "v": v, **(others or {})}, scalars, is_recorded)
    if is_recorded:
        return _Recorded.apply(q, k, v, (plan, addresses, others or {}))  # type: ignore[no-any-return]
    out = torch.empty_like(q)
    addresses.append(out.data_ptr())
    plan.launch(addresses)
    count_served("forward")
    return out


def _make_plan(kind: Any, sizes: Any, tensors: Tensors, scalars: Scalars, is_recorded: bool) -> Plan:
    """A decode step has more keys than the step before, whose plan is of no further use and is changed."""
    plan, earlier_sizes = None, thread.latest_sizes.get(kind)
    if earlier_sizes and earlier_sizes[0] < sizes[0] and not is_recorded:
        plan = thread.plans.pop((kind, earlier_sizes), None)
    if not (plan and plan.scalars == scalars and plan.resize(tensors)):
        tensors["out"] = torch.empty_like(tensors["q"])
        if is_recorded:
            tensors["stats"] = _results.new_lse("q", tensors["q"], scalars, 2)
        plan = Plan("forward", tensors, scalars)
    if plan.is_reusable:
        thread.latest_sizes[kind] = sizes
    return thread.remember((kind, sizes), plan)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Plan, list[int], Tensors]) -> Tensor:
        plan, addresses, others = call
        out, stats = torch.empty_like(q), q.new_empty(plan.shapes[-1], dtype=torch.float32)
        plan.launch((*addresses, out.data_ptr(), stats.data_ptr()))
        count_served("forward")
        ctx.save_for_backward(out, stats, q, k, v, *others.values())
        ctx.plan, ctx.names, ctx.scalars = plan, ("q", "k", "v", *others), plan.scalars
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (dout, *ctx.saved_tensors)
        gradients = _launch_backward(ctx, tensors) or _autograd.input_gradients(
            ctx.names, ctx.needs_input_grad[:3], tensors, ctx.scalars
        )
        return *gradients[:3], None


def _launch_backward(ctx: Any, tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
    """`tensors` are dout, out, stats and the inputs. Hooks may have copied them since the forward pass."""
    dout, _, _, q, k, v, *_ = tensors
    if torch.is_grad_enabled() or is_traced() or type(dout) is not Tensor or not torch._C._has_storage(dout):
        return None
    if dout.is_neg() or torch._C._get_deterministic_algorithms() or not _session.current().direct:
        return None
    addresses = [x.data_ptr() for x in tensors]
    key = (ctx.plan, *[x.stride() for x in tensors], *[address % ALIGNMENT for address in addresses])
    plan = thread.plans.get(key)
    if plan is None and any(x.stride(-1) != 1 for x in (dout, q, k, v)):
        return None
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    if plan is None:
        named = dict(zip(("dout", "out", "stats", *ctx.names), tensors, strict=True))
        plan = thread.remember(key, Plan("backward", named | {"dq": dq, "dk": dk, "dv": dv}, ctx.scalars))
    plan.launch((*addresses, dq.data_ptr(), dk.data_ptr(), dv.data_ptr()))
    count_served("backward")
    return [dq, dk, dv]


def _translate_options(_q: Tensor, _k: Tensor, _v: Tensor, *options: tuple[str, Any]) -> Scalars:
    return split({}, dict(options))[1]


def attend_with_options(q: Any, k: Any, v: Any, options: Any) -> Tensor | None:
    """`attend` for the keyword options of attnd.attention."""
    if not _REPEATABLE.issuperset(options):
        return None
    return attend(q, k, v, None, _translate_options, *options.items())
