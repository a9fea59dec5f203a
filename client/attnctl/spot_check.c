#include "client/attnctl/spot_check.h"

#include "base/cleanup.h"
#include "base/macros.h"
#include "proto/op/error.h"
#include "reference/element.h"
#include "reference/verdict.h"

#define SPOT_TENSORS 6

/* Host copies of the parts that the check reads. */
struct spot {
    attnd_client *client;
    unsigned row_axis;
    attnd_tensor copies[SPOT_TENSORS];
    unsigned count;
};

static void spot_clear(struct spot *spot)
{
    for (unsigned i = 0; i < spot->count; i++)
        attnd_buffer_free(spot->copies[i].buffer);
}

/* Replaces a tensor with a copy of its first head's last rows. */
static attnd_status spot_fetch(struct spot *spot, const attnd_tensor **tensor, int64_t rows,
                               attnd_error *error)
{
    attnd_tensor part = **tensor, *copy = &spot->copies[spot->count++];
    int64_t skipped = (part.shape[spot->row_axis] - rows) * part.strides[spot->row_axis];

    part.offset += (uint64_t)skipped * dtype_size(part.dtype);
    part.shape[0] = part.shape[1] = part.shape[2] = 1;
    part.shape[spot->row_axis] = rows;
    *copy = attnd_tensor_dense(part.dtype, part.rank, part.shape);
    *tensor = copy;
    TRY(attnd_tensor_alloc(spot->client, copy, error));
    return attnd_run(spot->client,
                     &(attnd_op){.size = sizeof(attnd_op), .kind = ATTND_COPY, .src = &part, .dst = copy},
                     NULL, error);
}

attnd_status spot_check(attnd_client *client, const attnd_op *op, attnd_error *error)
{
    CLEANUP(spot_clear) struct spot spot = {.client = client, .row_axis = op->layout == ATTND_BHSD ? 2 : 1};
    int64_t queries = op->q->shape[spot.row_axis], keys = op->k->shape[spot.row_axis];
    attnd_op row = *op;
    struct verdict verdict;

    /* Aligned to the bottom right, the last query is where it was. */
    if (op->align == ATTND_TOP_LEFT || op->has_q_start || op->has_k_start)
        row.q_start += queries - 1;
    row.stats = row.dk = row.dv = NULL;
    TRY(spot_fetch(&spot, &row.k, keys, error));
    TRY(spot_fetch(&spot, &row.v, keys, error));

    const attnd_tensor **like_q[] = {&row.q, &row.out, &row.dout, &row.dq};
    for (size_t i = 0; i < ARRAY_SIZE(like_q); i++)
        if (*like_q[i])
            TRY(spot_fetch(&spot, like_q[i], 1, error));
    TRY(verdict_reach(&row, NULL, NULL, &verdict, error));
    if (!verdict.passed)
        return error_set(error, ATTND_DEVICE,
                         "the op's result is wrong, so it is not timed: in the last row, %s",
                         verdict.findings[0].text);
    return ATTND_OK;
}
