#include "client/direct/page_table.h"

#include "proto/op/error.h"

/* Where the one page lies until the op has been lowered. It is as aligned as any, and not NULL. */
#define PLACEHOLDER ATTND_PAGE_ALIGNMENT

bool page_table_has_addresses(const struct op *op)
{
    return op->args.block_table && op->args.block_table->dtype == ATTND_INT64;
}

static bool lies_in_pages(const attnd_op *op, const attnd_tensor *tensor)
{
    const bool is_scale = tensor == op->k_scale || tensor == op->v_scale;

    return tensor && (tensor == op->k || tensor == op->v || (is_scale && tensor->rank > 1));
}

attnd_status page_table_rewrite_op(struct op *op, attnd_error *error)
{
    op_for_each_tensor (given, op) {
        attnd_tensor *tensor = &given->tensor;

        if (tensor == op->args.block_table) {
            if ((uintptr_t)tensor->data % sizeof(int64_t))
                return error_set(error, ATTND_INVALID, "block_table: is not aligned to its 8-byte elements");
            tensor->dtype = ATTND_INT32;
        } else if (lies_in_pages(&op->args, tensor)) {
            if (tensor->data || tensor->shape[0] != 1)
                return error_set(error, ATTND_INVALID,
                                 "%s: with an int64 block_table, it is one page with an offset and no data",
                                 given->name);
            tensor->data = (void *)(uintptr_t)(PLACEHOLDER + tensor->offset);
            tensor->offset = 0;
        }
    }
    return ATTND_OK;
}

static void spread(const attnd_op *op, const attnd_tensor *tensor, struct view *view)
{
    if (!lies_in_pages(op, tensor))
        return;
    view->address -= PLACEHOLDER;
    view->batch = ATTND_PAGE_ALIGNMENT / type_size(view->type);
}

void page_table_rewrite_job(const struct op *op, struct job *job)
{
    const attnd_op *args = &op->args;

    spread(args, args->k, &job->k);
    spread(args, args->v, &job->v);
    spread(args, args->k_scale, &job->k_scale);
    spread(args, args->v_scale, &job->v_scale);
    job->pages.type = TYPE_INT64;
    job->page_count = INT64_MAX;
}
