"""An attention that, like ComfyUI's chunked one, never calls PyTorch's."""

import math

import torch


def wrap_attn(function):
    def call(*arguments, is_nested=False, **named):
        override = named.get("transformer_options", {}).get("optimized_attention_override")
        if override and not is_nested:
            return override(function, *arguments, is_nested=True, **named)
        return function(*arguments, **named)

    return call


@wrap_attn
def attention_sub_quad(
    q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **options
):
    if not skip_reshape:
        dim = q.shape[2] // heads
        q, k, v = (x.unflatten(2, (-1, dim)).movedim(2, 1) for x in (q, k, v))
    if options.get("enable_gqa"):
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * options.get("scale", q.shape[3] ** -0.5)
    if mask is not None:
        mask = mask.unsqueeze(1) if mask.ndim == 3 else mask
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    out = scores.softmax(3).to(v.dtype) @ v
    return out if skip_output_reshape else out.movedim(1, 2).flatten(2)


optimized_attention = optimized_attention_masked = attention_sub_quad
