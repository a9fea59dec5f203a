#include "client/lib/staging.h"

#include "base/strided.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "proto/op/validate.h"

#define ALIGNMENT 256

/* A buffer up to this size is kept for the next call, which saves making and mapping one. */
#define SPARE_MOST_BYTES (64 * MIB)

static bool tensor_is_plain(const attnd_tensor *tensor)
{
    return !tensor->buffer && !tensor_is_empty(tensor);
}

const char *staging_find_plain(const struct op *op)
{
    op_for_each_tensor (given, op)
        if (tensor_is_plain(&given->tensor))
            return given->name;
    return NULL;
}

/* Closes the gaps between a tensor's elements. The axes keep their order, and a broadcast stays one. */
static bool tensor_compact(attnd_tensor *tensor, int64_t *bytes)
{
    unsigned order[ATTND_MAX_RANK],
        count = strided_order(tensor->shape, tensor->strides, tensor->rank, order);
    int64_t elements = 1;

    for (unsigned i = 0; i < count; i++) {
        if (tensor->strides[order[i]] == 0)
            continue;
        tensor->strides[order[i]] = elements;
        if (__builtin_mul_overflow(elements, tensor->shape[order[i]], &elements))
            return false;
    }
    return !__builtin_mul_overflow(elements, (int64_t)dtype_size(tensor->dtype), bytes) &&
           *bytes < INT64_MAX / 64;
}

/* Touches the elements and nothing between them. The tensors differ only in strides and data. */
static void tensor_copy(const attnd_tensor *to, const attnd_tensor *from)
{
    int64_t shape[ATTND_MAX_RANK];

    for (unsigned axis = 0; axis < to->rank; axis++)
        shape[axis] = to->strides[axis] == 0 ? 1 : to->shape[axis];

    struct strided copy = strided_of(to->data, to->strides, from->data, from->strides, shape, to->rank,
                                     (int)dtype_size(to->dtype));
    strided_copy(&copy, 0, copy.elements);
}

static attnd_status staging_plan(struct staging *staging, struct op *op, uint64_t *total_bytes,
                                 attnd_error *error)
{
    staging->count = 0;
    *total_bytes = 0;
    op_for_each_tensor (given, op) {
        attnd_tensor *tensor = &given->tensor;
        int64_t bytes;

        if (!tensor_is_plain(tensor))
            continue;

        /* A cache and a packed output are written only in part, so the rest must come back as it was. */
        struct staging_copy *copy = &staging->copies[staging->count++];
        copy->plain = *tensor;
        copy->shared = tensor;
        copy->comes_out = op_writes(op, given);
        copy->goes_in = !copy->comes_out || op->args.cu_seqlens_q || op_appends_to(op, given);
        if (!tensor_compact(tensor, &bytes))
            return error_set(error, ATTND_NO_MEMORY, "%s: is too large to copy", given->name);
        tensor->offset = *total_bytes;
        *total_bytes += ROUND_UP((uint64_t)bytes, ALIGNMENT);
    }
    return ATTND_OK;
}

/* Leaves `given`, which may be NULL, as the client's spare buffer, and returns the one that was. */
static attnd_buffer *swap_spare(attnd_client *client, attnd_buffer *given)
{
    if (client_enter(client, NULL) != ATTND_OK)
        return given;

    struct buffer *spare = client->spare;
    client->spare = buffer_of(given);
    client_leave(client, ATTND_OK);
    return spare ? &spare->wire : NULL;
}

attnd_status staging_take_buffer(attnd_client *client, uint64_t bytes, attnd_buffer **buffer,
                                 attnd_error *error)
{
    *buffer = swap_spare(client, NULL);
    if (*buffer && (*buffer)->bytes >= bytes)
        return ATTND_OK;
    attnd_buffer_free(*buffer);
    return attnd_buffer_new(client, bytes, buffer, error);
}

/* After a failure, the daemon may still be using it. */
attnd_status staging_give_buffer(attnd_client *client, attnd_buffer *buffer, attnd_status status)
{
    bool is_kept = status == ATTND_OK && buffer && buffer->bytes <= SPARE_MOST_BYTES;

    attnd_buffer_free(is_kept ? swap_spare(client, buffer) : buffer);
    return status;
}

attnd_status staging_begin(attnd_client *client, struct staging *staging, struct op *op, attnd_error *error)
{
    struct op_shape shape;
    uint64_t bytes;

    TRY(op_validate(op, &shape, error));
    TRY(op_validate_memory(op, error));
    TRY(staging_plan(staging, op, &bytes, error));
    TRY(staging_take_buffer(client, bytes, &staging->buffer, error));
    for (struct staging_copy *copy = staging->copies; copy < staging->copies + staging->count; copy++) {
        copy->shared->buffer = staging->buffer;
        copy->shared->data = staging->buffer->data + copy->shared->offset;
        if (copy->goes_in)
            tensor_copy(copy->shared, &copy->plain);
    }
    return ATTND_OK;
}

attnd_status staging_end(attnd_client *client, const struct staging *staging, attnd_status status)
{
    for (unsigned i = 0; status == ATTND_OK && i < staging->count; i++)
        if (staging->copies[i].comes_out)
            tensor_copy(&staging->copies[i].plain, staging->copies[i].shared);
    return staging_give_buffer(client, staging->buffer, status);
}
