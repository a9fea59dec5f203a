#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "reference/noise.h"
#include "tests/hopper/model/memory.h"
#include "tests/standin/fiber.h"

#define MAX_THREADS 640
#define STACK_BYTES (32 * KIB)
#define MAX_PRODUCTS 64 /* that a warp has in flight */
#define MAX_COPIES 128
#define NAMED_BARRIERS 16
#define BARRIER_SLOTS (228 * KIB / sizeof(uint64_t))
#define PATIENCE 10000 /* turns without progress that count as a deadlock */

struct thread {
    struct fiber fiber;
    bool ended;
    uint32_t shares, products, groups; /* how many of each it has made */
    uint32_t group_ends[MAX_PRODUCTS];
};

struct warp {
    uint32_t shared[2][LANES], shares;
    struct chip_product products[MAX_PRODUCTS][LANES];
    uint32_t products_done;
};

struct barrier {
    uint32_t arrivals, awaited, phase;
    int64_t bytes;
};

static struct block {
    struct thread threads[MAX_THREADS];
    struct warp warps[MAX_THREADS / LANES];
    struct {
        uint32_t arrived, openings;
    } named_barriers[NAMED_BARRIERS];
    struct barrier barriers[BARRIER_SLOTS];
    struct box_copy copies[MAX_COPIES];
    uint32_t copy_count, running, idle_turns;
} block;

struct chip_place chip_place;
static struct fiber scheduler;
static struct noise order;

void chip_fail(const char *why)
{
    fprintf(stderr, "Hopper model: block %u: %s\n", chip_place.block, why);
    abort();
}

static struct thread *this_thread(void)
{
    return &block.threads[chip_place.thread];
}

static struct warp *this_warp(void)
{
    return &block.warps[chip_place.thread / LANES];
}

#define WAIT_UNTIL(condition)                                \
    do {                                                     \
        while (!(condition))                                 \
            fiber_switch(&this_thread()->fiber, &scheduler); \
        block.idle_turns = 0;                                \
    } while (0)

const uint32_t *chip_share(uint32_t value)
{
    struct warp *warp = this_warp();
    uint32_t number = this_thread()->shares++;

    warp->shared[number % 2][chip_place.thread % LANES] = value;
    warp->shares++;
    WAIT_UNTIL(warp->shares >= (number + 1) * LANES);
    return warp->shared[number % 2];
}

void chip_named_barrier(int number, int threads, bool waits)
{
    uint32_t openings = block.named_barriers[number].openings;

    if (++block.named_barriers[number].arrived == (threads ? (uint32_t)threads : block.running)) {
        block.named_barriers[number].arrived = 0;
        block.named_barriers[number].openings++;
    }
    WAIT_UNTIL(!waits || block.named_barriers[number].openings != openings);
}

static struct barrier *barrier_at(uint32_t address)
{
    return &block.barriers[address / sizeof(uint64_t)];
}

void chip_barrier_init(uint32_t barrier, uint32_t arrivals)
{
    *barrier_at(barrier) = (struct barrier){.arrivals = arrivals, .awaited = arrivals};
}

static void barrier_count(struct barrier *barrier, uint32_t arrivals, int64_t bytes)
{
    if (barrier->awaited < arrivals)
        chip_fail("a barrier has too many arrivals");
    barrier->awaited -= arrivals;
    barrier->bytes += bytes;
    if (barrier->awaited == 0 && barrier->bytes == 0) {
        barrier->awaited = barrier->arrivals;
        barrier->phase++;
    }
}

void chip_barrier_arrive(uint32_t barrier, uint32_t expected_bytes)
{
    barrier_count(barrier_at(barrier), 1, expected_bytes);
}

/* A copy lands only when somebody waits for it. */
static bool barrier_has_passed(uint32_t barrier, uint32_t parity)
{
    for (uint32_t i = block.copy_count; i-- > 0 && barrier_at(barrier)->phase % 2 == parity;) {
        if (block.copies[i].barrier == barrier) {
            barrier_count(barrier_at(barrier), 0, -(int64_t)memory_finish_copy(&block.copies[i]));
            block.copies[i] = block.copies[--block.copy_count];
        }
    }
    return barrier_at(barrier)->phase % 2 != parity;
}

void chip_barrier_wait(uint32_t barrier, uint32_t parity)
{
    WAIT_UNTIL(barrier_has_passed(barrier, parity));
}

void chip_encode_map(const struct gpu_tensor_map *map, unsigned char encoded[128])
{
    _Static_assert(sizeof *map <= 128, "a map is stored unencoded");
    memcpy(encoded, map, sizeof *map);
}

void chip_tensor_load(uint32_t destination, uint32_t barrier, uint64_t map, const int32_t at[5])
{
    WAIT_UNTIL(block.copy_count < MAX_COPIES);

    struct box_copy *copy = &block.copies[block.copy_count++];
    *copy = (struct box_copy){.destination = destination, .barrier = barrier};
    memcpy(&copy->map, (const void *)(uintptr_t)map, sizeof copy->map);
    memcpy(copy->at, at, sizeof copy->at);
    memory_start_copy(copy);
}

void chip_product_start(const struct chip_product *product)
{
    if (this_thread()->products - this_warp()->products_done == MAX_PRODUCTS)
        chip_fail("too many products are in flight");
    this_warp()->products[this_thread()->products++ % MAX_PRODUCTS][chip_place.thread % LANES] = *product;
}

void chip_product_commit(void)
{
    struct thread *thread = this_thread();

    thread->group_ends[++thread->groups % MAX_PRODUCTS] = thread->products;
}

void chip_product_wait(int pending)
{
    struct warp *warp = this_warp();
    uint32_t end = this_thread()->group_ends[(this_thread()->groups - pending) % MAX_PRODUCTS];

    chip_share(0);
    for (; warp->products_done < end; warp->products_done++)
        memory_multiply(warp->products[warp->products_done % MAX_PRODUCTS],
                        (int)(chip_place.thread / LANES % 4));
}

static void thread_end(void)
{
    this_thread()->ended = true;
    block.running--;
    WAIT_UNTIL(false);
}

/* A warp's lanes all have their turn together, as if in step. */
static void run_warp(uint32_t warp)
{
    for (chip_place.thread = warp * LANES; chip_place.thread < (warp + 1) * LANES; chip_place.thread++)
        if (!this_thread()->ended)
            fiber_switch(&scheduler, &this_thread()->fiber);
}

static void run_block(void *entry, const struct gpu_launch *launch)
{
    static char stacks[MAX_THREADS][STACK_BYTES];
    uint32_t warps = MAX(launch->threads / LANES, 1);

    memset(&block, 0, sizeof block);
    memory_reset(launch->shared_bytes);
    for (; block.running < launch->threads; block.running++)
        fiber_init(&block.threads[block.running].fiber, stacks[block.running] + STACK_BYTES, entry,
                   launch->arguments, launch->argument_bytes, thread_end);
    while (block.running > 0) {
        run_warp(noise_bits(&order) % warps);
        if (++block.idle_turns > PATIENCE)
            chip_fail("deadlock");
    }
    if (block.copy_count > 0)
        chip_fail("the block ended with a copy in flight");
}

void chip_launch(void *entry, const struct gpu_launch *launch)
{
    chip_place = (struct chip_place){.blocks = launch->blocks, .arguments = launch->arguments};
    for (; chip_place.block < launch->blocks; chip_place.block++)
        run_block(entry, launch);
}
