/* dsinks. A sink has no value, so its gradient from one row is minus its weight times dout . out. */
#pragma once

#include "kernels/cpu/simd/gradient.h"

struct sink_gradient {
    const struct job *job;
    int32_t head;
    double sum;
};

static int64_t sink_gradient_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    *(struct sink_gradient *)state = (struct sink_gradient){tiling->job, (int32_t)unit, 0};
    return tiling->job->count * DIV_UP(tiling->job->seq_q, CPU_BLOCK_ROWS);
}

static void sink_gradient_step(void *state, int64_t step)
{
    struct sink_gradient *gradient = state;
    const struct job *job = gradient->job;
    struct span span = span_of(job, (int32_t)index_take(&step, job->count));
    struct range queries = range_block((struct range){0, span.queries}, CPU_BLOCK_ROWS, step);
    struct denominator sink = denominator_of_sink(job, &span, gradient->head);

    for (struct row row = {queries.begin, gradient->head}; row.query < queries.end; row.query++)
        gradient->sum -=
            denominator_weight(sink, denominator_load(&job->stats, &span, row)) * row_delta(job, &span, row);
}

static void sink_gradient_end(void *state)
{
    const struct sink_gradient *gradient = state;

    *VIEW_AT(float, &gradient->job->dsinks, 0, gradient->head, 0, 0) = (float)gradient->sum;
}
