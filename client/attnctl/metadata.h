/* What the metadata of an input file says about the op. Its layout is applied. Any other option that it sets
 * must be given as a flag too, because libraries differ in what they mean by each. `metadata` may be NULL. */
#pragma once

#include <jansson.h>

#include "client/attnctl/flags.h"

/* Sets the layout in `flags`, or fails if a flag or an earlier file has set another. `path` must outlive
 * them. */
attnd_status metadata_apply_layout(json_t *metadata, const char *path, struct op_flags *flags,
                                   attnd_error *error);

/* Fails if the metadata sets an option that `op` lacks. */
attnd_status metadata_check_options(json_t *metadata, const char *path, const attnd_op *op,
                                    attnd_error *error);
