/* The ops that go with a forward op. Each gets the forward op's options, less those that its kind refuses. */
#pragma once

#include "proto/op/attnd_op.h"

/* The caller adds dout and the gradients. It reads stats if there are any, which lose nothing, else lse. */
static inline attnd_op pass_backward(const attnd_op *forward)
{
    attnd_op op = *forward;

    op.kind = ATTND_BACKWARD;
    if (op.stats)
        op.lse = NULL;
    return op;
}

static inline attnd_op pass_dropout_mask(const attnd_op *forward, const attnd_tensor *keep)
{
    return (attnd_op){
        .size = sizeof(attnd_op),
        .kind = ATTND_DROPOUT_MASK,
        .queue = forward->queue,
        .cu_seqlens_q = forward->cu_seqlens_q,
        .cu_seqlens_k = forward->cu_seqlens_k,
        .align = forward->align,
        .q_start = forward->q_start,
        .k_start = forward->k_start,
        .has_q_start = forward->has_q_start,
        .has_k_start = forward->has_k_start,
        .dropout = forward->dropout,
        .seed = forward->seed,
        .seed_offset = forward->seed_offset,
        .rng_state = forward->rng_state,
        .keep = keep,
    };
}
