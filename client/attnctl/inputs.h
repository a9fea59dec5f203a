/* The inputs of `attnctl submit`: tensors from files, known by their role in the op. */
#pragma once

#include "client/attnctl/files/file.h"
#include "client/attnctl/files/stored.h"
#include "client/attnctl/flags.h"

enum role {
    ROLE_Q,
    ROLE_K,
    ROLE_V,
    ROLE_DOUT,
    ROLE_BIAS,
    ROLE_MASK,
    ROLE_BLOCK_MASK,
    ROLE_PARTIAL_BLOCKS,
    ROLE_ALIBI,
    ROLE_SINKS,
    ROLE_CU_SEQLENS_Q,
    ROLE_CU_SEQLENS_K,
    /* An earlier run's results, which a merge reads. */
    ROLE_OUT,
    ROLE_LSE,
    ROLE_STATS,
    ROLE_COUNT,
};

#define INPUTS_MAX_FILES 16

struct input {
    struct stored_tensor stored;
    attnd_dtype dtype; /* as the op takes it; 0: no file has this tensor */
};

struct inputs {
    bool results; /* take the roles from ROLE_OUT on, and not those before it */
    bool ignore_metadata;
    struct input by_role[ROLE_COUNT];
    struct file files[INPUTS_MAX_FILES];
    unsigned file_count;
};

const char *role_name(enum role role);

/* Reads FILE or NAME=FILE. Tensors with no role are left out, with a note on standard error. A layout in the
 * metadata goes into `flags`. */
attnd_status inputs_add(struct inputs *inputs, const char *argument, struct op_flags *flags,
                        attnd_error *error);
void inputs_clear(struct inputs *inputs);
