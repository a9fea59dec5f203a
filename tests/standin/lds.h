/* The running block's LDS, and a record of which waves have used each byte since the last barrier. Only the
 * card's thread is here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "tests/standin/lane.h"

/* The most of any chip. */
#define LDS_BYTES 163840

/* The name by which kernels know it. */
extern LANE_EXPORT char gpu_shared[LDS_BYTES];

/* What a block may have on this chip. */
size_t lds_bytes_of(const char *arch);

void lds_poison(void);
void lds_pass_barrier(void);

/* Waves run in turn from one barrier to the next. This comes before each turn. */
void lds_change_wave(void);

/* Ends the process if the running lane's access overruns what the launch asked for, or races another wave. */
void lds_check(size_t offset, size_t bytes, bool is_write);
