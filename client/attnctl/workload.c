#include "client/attnctl/workload.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "client/attnctl/spot_check.h"
#include "os/process.h"
#include "proto/op/error.h"
#include "reference/element.h"
#include "reference/noise.h"
#include "reference/passes.h"

/* A larger tensor repeats its first so many values, which costs a copy on the device and no more. The number
 * is not a power of two, so that rows and heads do not repeat in step. */
#define FILL_ELEMENTS ((int64_t)(4 * MIB - 192))

static attnd_tensor *describe(struct workload *workload, const struct workload_shape *shape, int64_t rows,
                              int64_t heads)
{
    attnd_tensor *tensor = &workload->tensors[workload->tensor_count++];
    bool bhsd = workload->op.layout == ATTND_BHSD;

    *tensor = attnd_tensor_dense(
        shape->dtype, 4, (int64_t[]){shape->batch, bhsd ? heads : rows, bhsd ? rows : heads, shape->dim});
    return tensor;
}

static attnd_status allocate(struct workload *workload, attnd_tensor *tensor, bool on_host,
                             attnd_error *error)
{
    if (on_host || workload->device.shares_host_memory)
        return attnd_tensor_alloc(workload->client, tensor, error);
    return attnd_tensor_alloc_device(workload->client, NULL, tensor, error);
}

static attnd_status fill(struct workload *workload, const attnd_tensor *tensor, struct noise *noise,
                         attnd_error *error)
{
    int64_t count = element_count(tensor);
    attnd_tensor source = attnd_tensor_dense(tensor->dtype, 1, (int64_t[]){MIN(count, FILL_ELEMENTS)});
    attnd_status status = ATTND_OK;

    TRY(attnd_tensor_alloc(workload->client, &source, error));
    noise_fill(noise, source.dtype, source.data, (size_t)source.shape[0]);
    for (int64_t done = 0; done < count && status == ATTND_OK; done += FILL_ELEMENTS) {
        attnd_tensor target =
            attnd_tensor_dense(tensor->dtype, 1, (int64_t[]){MIN(count - done, FILL_ELEMENTS)});
        attnd_op copy = {.size = sizeof copy, .kind = ATTND_COPY, .src = &source, .dst = &target};

        source.shape[0] = target.shape[0];
        target.buffer = tensor->buffer;
        target.offset = tensor->offset + (uint64_t)done * dtype_size(tensor->dtype);
        status = attnd_run(workload->client, &copy, NULL, error);
    }
    attnd_buffer_free(source.buffer);
    return status;
}

/* Copies K and V into sequences, which take their place in the op. */
static attnd_status page(struct workload *workload, const struct workload_shape *shape, attnd_error *error)
{
    attnd_sequence_shape stored = {
        sizeof stored, shape->dtype, 1, (uint32_t)shape->kv_heads, (uint32_t)shape->dim, 0};
    attnd_op *op = &workload->op;

    workload->sequences = calloc((size_t)shape->batch, sizeof(attnd_sequence *));
    if (!workload->sequences)
        return error_no_memory(error);
    for (int64_t i = 0; i < shape->batch; i++)
        TRY(attnd_sequence_new(workload->client, NULL, &stored, &workload->sequences[i], error));
    op->sequences = workload->sequences;
    op->sequence_count = (uint32_t)shape->batch;

    attnd_op append = {.size = sizeof append,
                       .kind = ATTND_APPEND,
                       .layout = op->layout,
                       .sequences = op->sequences,
                       .sequence_count = op->sequence_count,
                       .k_new = op->k,
                       .v_new = op->v};
    TRY(attnd_run(workload->client, &append, NULL, error));
    op->k = op->v = NULL;
    return ATTND_OK;
}

static attnd_op describe_backward(struct workload *workload, const struct workload_shape *shape)
{
    attnd_tensor *stats = &workload->tensors[workload->tensor_count++];

    *stats = attnd_tensor_dense(ATTND_FP32, 4, (int64_t[]){shape->batch, shape->heads, shape->queries, 2});
    workload->op.stats = stats;

    attnd_op op = pass_backward(&workload->op);
    op.dout = describe(workload, shape, shape->queries, shape->heads);
    op.dq = describe(workload, shape, shape->queries, shape->heads);
    op.dk = describe(workload, shape, shape->keys, shape->kv_heads);
    op.dv = describe(workload, shape, shape->keys, shape->kv_heads);
    return op;
}

attnd_status workload_open(struct workload *workload, const attnd_options *connection,
                           const struct workload_shape *shape, const attnd_op *options, attnd_error *error)
{
    attnd_op *op = &workload->op;
    struct noise noise = {(uint64_t)process_id()};

    *op = *options;
    op->q = describe(workload, shape, shape->queries, shape->heads);
    op->k = describe(workload, shape, shape->keys, shape->kv_heads);
    op->v = describe(workload, shape, shape->keys, shape->kv_heads);
    op->out = describe(workload, shape, shape->queries, shape->heads);

    attnd_op timed = shape->backward ? describe_backward(workload, shape) : *op;
    workload->device.size = sizeof workload->device;
    TRY(attnd_connect(connection, &workload->client, error));
    TRY(attnd_queue_device(workload->client, NULL, &workload->device, error));
    TRY(attnd_check(workload->client, &timed, error));
    for (attnd_tensor *tensor = workload->tensors; tensor < workload->tensors + workload->tensor_count;
         tensor++) {
        TRY(allocate(workload, tensor, shape->host_io && (tensor == op->q || tensor == op->out), error));
        if (tensor == op->q || tensor == op->k || tensor == op->v || tensor == timed.dout)
            TRY(fill(workload, tensor, &noise, error));
    }
    if (shape->paged)
        TRY(page(workload, shape, error));
    if (shape->backward) {
        TRY(attnd_run(workload->client, op, NULL, error));
        *op = timed;
    }
    TRY(attnd_run(workload->client, op, NULL, error));
    TRY(spot_check(workload->client, &timed, error));
    if (shape->paged) {
        attnd_buffer_free(timed.k->buffer);
        attnd_buffer_free(timed.v->buffer);
    }
    return ATTND_OK;
}

void workload_close(struct workload *workload)
{
    attnd_disconnect(workload->client);
    free(workload->sequences);
}

double workload_flops(const struct workload_shape *shape, const attnd_op *options)
{
    bool placed = options->has_q_start || options->has_k_start || options->align == ATTND_TOP_LEFT;
    double diagonal =
        placed ? (double)options->q_start - (double)options->k_start : (double)(shape->keys - shape->queries);
    double left = options->has_window_left ? (double)options->window_left : INFINITY;
    double right = options->causal ? 0 : options->has_window_right ? (double)options->window_right : INFINITY;
    double scores = 0;

    for (int64_t query = 0; query < shape->queries; query++) {
        double own = diagonal + (double)query;

        scores += fmax(0, fmin(own + right + 1, (double)shape->keys) - fmax(own - left, 0));
    }
    return (shape->backward ? 10 : 4) * scores * (double)shape->batch * (double)shape->heads *
           (double)shape->dim;
}

double workload_bytes(const struct workload_shape *shape)
{
    double rows =
        (double)shape->heads * (double)shape->queries + (double)shape->kv_heads * (double)shape->keys;

    return (shape->backward ? 4 : 2) * rows * (double)shape->batch * (double)shape->dim *
           (double)dtype_size(shape->dtype);
}
