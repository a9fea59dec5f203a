/* A card is one GPU that attnd has kernels for: its driver, its context, and the kernels loaded into that so
 * far. The daemon's GPU device and direct mode both use it. Any thread may use it. */
#pragma once

#include <pthread.h>

#include "driver/driver.h"

#define CARD_KERNEL_BUCKETS 128

struct card {
    struct driver driver;
    struct chip chip;
    struct context context;
    bool is_wddm; /* see os_gpus_are_wddm() */

    pthread_mutex_t lock; /* over the rest */
    struct loaded_module *modules;
    struct loaded_kernel *kernels[CARD_KERNEL_BUCKETS];
};

/* The card must not move while it is open. `library` is as for driver_open(). */
attnd_status card_open(struct card *card, const struct runtime *runtime, const char *library,
                       unsigned ordinal, bool portable, attnd_error *error);

/* None of its kernels may be running. */
void card_close(struct card *card);

/* Makes the card the calling thread's current GPU, which every driver call on it needs. */
attnd_status card_enter(const struct card *card, struct context *previous, attnd_error *error);
void card_leave(const struct card *card, const struct context *previous);

/* Loading, allocating or waiting would spoil a graph that the program is capturing, unless the thread's mode
 * is DRIVER_CAPTURE_RELAXED. The mode is exchanged, so a second call puts the program's back. */
void card_exchange_capture_mode(const struct card *card, int *mode);

/* The driver's handle for a launch's kernel. The first use of a module loads it, which on NVIDIA may mean
 * compiling it. The card must have been entered. */
attnd_status card_find_kernel(struct card *card, const struct gpu_launch *launch, void **function,
                              attnd_error *error);
