/* The running block's LDS, and a record of which waves have used each byte since the last barrier. Only the
 * card's thread is here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "tests/standin/lane.h"

#define LDS_BYTES 65536

/* The name by which kernels know it. */
extern LANE_EXPORT char gpu_shared[LDS_BYTES];

void lds_poison(void);
void lds_pass_barrier(void);

/* Waves run in turn from one barrier to the next. This comes before each turn. */
void lds_change_wave(void);

/* Ends the process if the running lane's access overruns what the launch asked for, or races another wave. */
void lds_check(size_t offset, size_t bytes, bool is_write);
