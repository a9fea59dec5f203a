/* What short_backward.c and its method share. */
#pragma once

/* The most queries, and keys, of a sequence. */
#define SHORT_LENGTH 64

/* The kernel has PASS_BIAS's shape, but for its shared memory. */
#define SHORT_SHARED_KIB(lanes) ((lanes) == 32 ? 68 : 58)
