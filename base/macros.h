/* Small macros that every layer uses. Freestanding, so that kernels can too. */
#pragma once

#include <stddef.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* These evaluate their arguments more than once, which lets them stand in constant expressions. */
#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) ((x) < (low) ? (low) : MIN(x, high))
#define DIV_UP(x, step) (((x) + (step) - 1) / (step))
#define ROUND_UP(x, step) (DIV_UP(x, step) * (step))

#define KIB (1ULL << 10)
#define MIB (1ULL << 20)
#define GIB (1ULL << 30)
