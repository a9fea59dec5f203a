/* Host code that puts one pass of a job on a stream, whole or a slice at a time. It keeps no state. */
#pragma once

#include "kernels/gpu/hopper/operands.h"

/* Launches the pass's work tiles from run->cursor[1] on, for about as long as the budget, and takes their
 * time from it. Returns whether that ended the pass; the cursor is then zero again. */
bool hopper_pass_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         const struct operands *operands, enum hopper_pass pass, uint64_t *budget_ns);
