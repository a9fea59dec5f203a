/* A model of as much of a Hopper multiprocessor as the kernels use, so that their source can run on the host.
 * The headers under this folder stand in for those that hold inline PTX, and call it. One thread may use it.
 *
 * Each GPU thread is a fiber, and warps run in a random order. What is asynchronous on the card happens only
 * when it is waited for, and until then a copy's place holds NaN. So a missing wait spoils the result, an
 * early release is likely to, and a deadlock ends the program with a message. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(default)

struct gpu_launch;
struct gpu_tensor_map;

void chip_encode_map(const struct gpu_tensor_map *map, unsigned char encoded[128]);
void chip_launch(void *entry, const struct gpu_launch *launch);

/* The rest is for kernels. */
struct chip_place {
    uint32_t thread, block, blocks;
    const void *arguments;
};

extern struct chip_place chip_place;

uint32_t chip_shared_address(const void *pointer);

/* The eight elements at an aligned address in shared memory. */
const uint16_t *chip_shared_row(uint32_t address);

/* Every lane of the warp gives a value, and gets all 32. */
const uint32_t *chip_share(uint32_t value);
void chip_named_barrier(int number, int threads, bool waits);

void chip_barrier_init(uint32_t barrier, uint32_t arrivals);
void chip_barrier_arrive(uint32_t barrier, uint32_t expected_bytes);
void chip_barrier_wait(uint32_t barrier, uint32_t parity);
void chip_tensor_load(uint32_t destination, uint32_t barrier, uint64_t map, const int32_t at[5]);

/* One thread's part of a product. */
struct chip_product {
    uint32_t type;
    int n;
    float *d;
    const uint32_t *a_pairs; /* if NULL, A is in shared memory and the depth runs along B's rows */
    uint64_t a, b;
    bool add;
};

void chip_product_start(const struct chip_product *product);
void chip_product_commit(void);
void chip_product_wait(int pending);

uint32_t chip_round(uint32_t type, float value);

#pragma GCC visibility pop
