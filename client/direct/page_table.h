/* In direct mode a block_table may hold addresses, so that pages can lie in any number of allocations. Such a
 * table is int64, and each entry is a page's address divided by ATTND_PAGE_ALIGNMENT. k and v describe one
 * page, by their offsets in it. The daemon takes no such table, so validation and lowering know nothing of
 * it. */
#pragma once

#include "kernels/job.h"
#include "proto/op/op.h"

bool page_table_has_addresses(const struct op *op);

/* Turns the op into one with an ordinary table and one page, for validation. */
attnd_status page_table_rewrite_op(struct op *op, attnd_error *error);

/* Makes the job that came of that op reach every page. */
void page_table_rewrite_job(const struct op *op, struct job *job);
