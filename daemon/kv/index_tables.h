/* Index tables are the offsets, lengths and block tables that decide which memory an op touches. A client can
 * change its shared memory at any moment, so the worker copies those that lie there, and checks the copy.
 * Those in device memory are left to kernels/poison.h. They belong to the device's worker. */
#pragma once

#include "daemon/account.h"
#include "daemon/device/work.h"

/* The daemon's own tables for one run of a work. */
struct index_tables {
    struct work *work;
    struct account *account; /* pays for them */
    struct charge bytes;
    void *list[5]; /* q_offsets, k_offsets, k_lengths, k_first, pages */
    unsigned count;
};

/* Points a view of the job at a new, zeroed table of `rows` by `columns`. */
attnd_status index_tables_add(struct index_tables *tables, struct view *view, enum element_type type,
                              int64_t rows, int64_t columns, void **table, attnd_error *error);

void index_tables_clear(struct index_tables *tables);

/* Points the job at checked copies, and lowers its longest lengths to the true ones. */
attnd_status index_tables_capture(struct index_tables *tables, attnd_error *error);

/* How many rows sequence `index` appends, after capture; the most that it may, if that is not on the host. */
int64_t index_tables_new_rows(const struct index_tables *tables, int32_t index);
