#include "client/lib/detour.h"

#include "client/lib/proxy.h"
#include "client/lib/run.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "proto/op/validate.h"

#define ALIGNMENT 256

/* A buffer up to this size is kept for the next call, which saves making and mapping one. */
#define SPARE_MOST_BYTES (64 * MIB)

struct leg {
    attnd_tensor plain;
    attnd_tensor *shared; /* the op's own */
    bool goes_in, comes_out;
};

struct detour {
    unsigned count;
    uint64_t bytes;
    struct leg legs[OP_MAX_TENSORS];
};

static bool tensor_is_plain(const attnd_tensor *tensor)
{
    return !tensor->buffer && !tensor_is_empty(tensor);
}

const char *detour_find_plain(const struct op *op)
{
    op_for_each_tensor (given, op)
        if (tensor_is_plain(&given->tensor))
            return given->name;
    return NULL;
}

/* Closes the gaps between a tensor's elements. The axes keep their order, and a broadcast stays one. */
static bool tensor_compact(attnd_tensor *tensor, int64_t *bytes)
{
    unsigned order[ATTND_MAX_RANK], count = tensor_sort_axes(tensor, order);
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
    unsigned order[ATTND_MAX_RANK], count = tensor_sort_axes(to, order), first = 0;
    int64_t size = (int64_t)dtype_size(to->dtype), run = 1, index[ATTND_MAX_RANK] = {0}, to_at = 0,
            from_at = 0;

    while (first < count && to->strides[order[first]] == 0)
        first++;
    for (; first < count && to->strides[order[first]] == run && from->strides[order[first]] == run; first++)
        run *= to->shape[order[first]];

    for (;;) {
        unsigned i = first;

        memcpy((char *)to->data + to_at * size, (const char *)from->data + from_at * size,
               (size_t)(run * size));
        for (; i < count && ++index[i] == to->shape[order[i]]; i++) {
            to_at -= (index[i] - 1) * to->strides[order[i]];
            from_at -= (index[i] - 1) * from->strides[order[i]];
            index[i] = 0;
        }
        if (i == count)
            return;
        to_at += to->strides[order[i]];
        from_at += from->strides[order[i]];
    }
}

static attnd_status detour_plan(struct detour *detour, struct op *op, attnd_error *error)
{
    detour->count = 0;
    detour->bytes = 0;
    op_for_each_tensor (given, op) {
        attnd_tensor *tensor = &given->tensor;
        int64_t bytes;

        if (!tensor_is_plain(tensor))
            continue;

        /* A cache and a packed output are written only in part, so the rest must come back as it was. */
        struct leg *leg = &detour->legs[detour->count++];
        leg->plain = *tensor;
        leg->shared = tensor;
        leg->comes_out = op_writes(op, given);
        leg->goes_in =
            !leg->comes_out || op->args.cu_seqlens_q || tensor == op->args.k || tensor == op->args.v;
        if (!tensor_compact(tensor, &bytes))
            return error_set(error, ATTND_NO_MEMORY, "%s: is too large to copy", given->name);
        tensor->offset = detour->bytes;
        detour->bytes += ROUND_UP((uint64_t)bytes, ALIGNMENT);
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

attnd_status detour_run(attnd_client *client, struct op *op, attnd_result *result, attnd_error *error)
{
    struct op_shape shape;
    struct detour detour;

    TRY(op_validate(op, &shape, error));
    TRY(op_validate_memory(op, error));
    TRY(detour_plan(&detour, op, error));

    attnd_buffer *buffer = swap_spare(client, NULL);
    if (!buffer || buffer->bytes < detour.bytes) {
        attnd_buffer_free(buffer);
        TRY(attnd_buffer_new(client, detour.bytes, &buffer, error));
    }
    for (unsigned i = 0; i < detour.count; i++) {
        attnd_tensor *shared = detour.legs[i].shared;

        shared->buffer = buffer;
        shared->data = buffer->data + shared->offset;
        if (detour.legs[i].goes_in)
            tensor_copy(shared, &detour.legs[i].plain);
    }

    attnd_status status = run_and_wait(client, op, result, error);
    for (unsigned i = 0; status == ATTND_OK && i < detour.count; i++)
        if (detour.legs[i].comes_out)
            tensor_copy(&detour.legs[i].plain, detour.legs[i].shared);
    attnd_buffer_free(status == ATTND_OK && buffer->bytes <= SPARE_MOST_BYTES ? swap_spare(client, buffer)
                                                                              : buffer);
    return status;
}
