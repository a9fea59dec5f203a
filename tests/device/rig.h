/* A rig drives a GPU device as the engine would, with no daemon. It checks an op by running it on the CPU
 * device too, in a twin of all its memory, so a byte that either should have left alone is compared as well.
 * There is one for a test. */
#pragma once

#include <check.h>

#include "daemon/device/device.h"
#include "driver/driver.h"
#include "reference/noise.h"

enum site {
    SITE_PLAIN, /* host memory that is not pinned */
    SITE_PINNED,
    SITE_CARD,
    SITES,
};

/* Where a site's tensors are carved from. On the card, `data` is the test's copy. */
struct arena {
    char *data, *twin;
    struct memory *memory;
    uint64_t used;
};

struct rig {
    struct device *gpu, *cpu;
    struct arena arenas[SITES];
    struct noise noise;
    attnd_error error;
    unsigned slices; /* that the last run took */
};

extern struct rig rig;

extern enum device_backend rig_backend;
extern struct device_options rig_options;

#define RIG_SKIP 77

/* Sets those two: to the named HIP library, or if that is NULL to the machine's own GPU, if it has one. */
bool rig_choose(const char *hip_library);
const struct runtime *rig_runtime(void);

#define ASSERT_OK(call) ck_assert_msg((call) == ATTND_OK, "%s: %s", #call, rig.error.message)
#define ASSERT_FAILS(call, status, words)                                                              \
    do {                                                                                               \
        ck_assert_int_eq(call, status);                                                                \
        ck_assert_msg(strstr(rig.error.message, words), "no \"%s\" in: %s", words, rig.error.message); \
    } while (0)

#define SHAPE(...) (sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), ((int64_t[]){__VA_ARGS__})

/* Fixtures. rig_open() undoes itself if it fails. */
attnd_status rig_open(void);
void rig_setup(void);
void rig_close(void);

/* Forgets every tensor. */
void rig_clear(void);

int64_t rig_random(int64_t low, int64_t high);

/* Gives a described tensor memory, with guards around it. Floats are normal, and the rest is noise. */
attnd_tensor *rig_place(enum site site, attnd_tensor tensor);
attnd_tensor *rig_dense(enum site site, attnd_dtype dtype, uint32_t rank, const int64_t *shape);

/* With its axes in any order and direction, and gaps between them. */
attnd_tensor *rig_scattered(enum site site, attnd_dtype dtype, uint32_t rank, const int64_t *shape);
attnd_tensor *rig_integers(enum site site, const int32_t *values, uint32_t rank, const int64_t *shape);

/* Lowers a valid op for the GPU. */
void rig_lower(attnd_op op, struct work *work);

/* Launches prepared works as one slice, and waits for it. */
void rig_slice(struct work *works, unsigned count, uint64_t budget_ns);

/* A work's whole life, or a batch's. Returns the first failure. */
attnd_status rig_run(struct work *works, unsigned count, uint64_t budget_ns);

/* Between the test's memory and the card's. */
attnd_status rig_write(const struct memory *memory, const void *data, uint64_t bytes);
attnd_status rig_read(const struct memory *memory, void *data, uint64_t bytes);

/* Runs the ops in one batch. Unless that fails, their results must be the CPU's: to the bit for a copy, an
 * append or a mask. */
attnd_status rig_check(const attnd_op *ops, unsigned count, uint64_t budget_ns);

/* Runs a suite, in this process if the GPU is a real one, and returns an exit status. */
int rig_main(Suite *suite, bool in_process);
