/* What a kernel's host build calls in the stand-in. Freestanding. Each lane is a fiber on the card's thread;
 * a call that needs other lanes returns when every lane of the wave that still runs has made it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define LANE_MAX_WAVE 64
#define LANE_EXPORT __attribute__((visibility("default")))

/* A host build exports one of these, as `standin_module`. */
struct standin_module {
    uint32_t max_threads;
    const char *begin, *end; /* of its image, which holds its constants */
};

/* Of the lane that is running. */
struct lane_place {
    uint32_t thread, block;
    const void *arguments;
};

extern LANE_EXPORT struct lane_place lane_place;

struct lane_values {
    uint64_t active; /* the lanes that have not returned */
    uint32_t of[LANE_MAX_WAVE];
};

/* Gives a value and gets the whole wave's, which last until the lane next waits for others. */
LANE_EXPORT const struct lane_values *lane_exchange(uint32_t value);

LANE_EXPORT uint64_t lane_ballot(bool condition);
LANE_EXPORT void lane_barrier(void);
LANE_EXPORT _Noreturn void lane_trap(void);

/* Each gives the lane's parts of A and B, and gets its part of their product, which lasts as above. */
LANE_EXPORT const float *lane_mfma(const float *a, const float *b);
LANE_EXPORT const float *lane_wmma(const float *a, const float *b);
LANE_EXPORT const float *lane_wmma_rdna4(const float *a, const float *b);

/* Gives eight numbers, and gets those of the lane's half-wave, by number and then by lane. They last as
 * above. */
LANE_EXPORT const float *lane_row_share(const float *own);
