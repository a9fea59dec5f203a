/* A stream brings the two sources through shared memory, a step at a time, and multiplies a wave's resident
 * rows with them. Every thread of the block calls, in this order:
 *
 *     stream_open        starts fetching; the loads of resident_load() or stream_load_queries() overlap these
 *     stream_await_first
 *     for each of its steps:
 *         steps_look_ahead
 *         stream_mma_abt    the first product: resident rows with one side's rows
 *         stream_barrier    across it, waves may exchange tiles, in stream_parity()'s buffer
 *         stream_mma_ab     the second product: weights with one side's rows; a wave may leave it out
 *         stream_advance
 *     stream_complete       after the last step of the forward pass, on its accumulators
 *
 * A stream may be opened again for other sources. stream_bwd_stats() and stream_scales() are good from
 * stream_mma_abt to stream_advance.
 *
 * There are five, which differ in how rows travel. */
#pragma once

#include "kernels/gpu/attention/source.h"
#include "kernels/gpu/attention/steps.h"

/* fp32 is cut into planes on its way, so it has to pass through registers. */
#if defined(TILE_COPIES_ASYNC) && !FALLBACK && !FP32
#define STREAM_IS_ASYNC 1
#else
#define STREAM_IS_ASYNC 0
#endif

/* Whether stream_open() also copies the queries to shared memory. stream_load_queries() then reads them from
 * there, and so must follow stream_await_first(). */
#define STREAM_FETCHES_QUERIES (STREAM_IS_ASYNC && !QUANTIZED && PASS == PASS_DECODE && LDS_DEPTHS == 0)

#if FALLBACK
#include "kernels/gpu/attention/stream_fallback.h"
#elif STREAM_IS_ASYNC && QUANTIZED
#include "kernels/gpu/attention/stream_quantized_async.h"
#elif STREAM_IS_ASYNC
#include "kernels/gpu/attention/stream_async.h"
#elif QUANTIZED
#include "kernels/gpu/attention/stream_quantized.h"
#else
#include "kernels/gpu/attention/stream_staged.h"
#endif

#if !STREAM_IS_ASYNC || QUANTIZED
KERNEL_INLINE void stream_load_queries(const struct stream *stream, const struct block *block,
                                       struct resident *resident)
{
    (void)stream;
    if (QUANTIZED)
        query_units_choose(block);
    resident_load(resident, block, &block->job->q, (int32_t)block->job->dim);
}
#endif

#if !(STREAM_IS_ASYNC && QUANTIZED)
KERNEL_INLINE void stream_complete(const struct block *block, struct acc *acc)
{
    (void)block, (void)acc;
}

KERNEL_INLINE const SHARED struct step_scales *stream_scales(const struct stream *stream)
{
#if QUANTIZED
    return &stream->memory->scales;
#else
    (void)stream;
    return 0;
#endif
}
#endif
