/* Counters of the ops that ran. One worker thread adds to them, and any thread may read them. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef _Atomic uint64_t counter;

static inline uint64_t counter_get(const counter *value)
{
    return atomic_load_explicit(value, memory_order_relaxed);
}

static inline void counter_set(counter *value, uint64_t amount)
{
    atomic_store_explicit(value, amount, memory_order_relaxed);
}

/* With one writer, this needs no locked instruction. A negative amount wraps to the right sum. */
static inline void counter_add(counter *value, uint64_t amount)
{
    counter_set(value, counter_get(value) + amount);
}

struct usage {
    counter requests, failed;
    counter in_flight; /* waiting or running */
    counter device_ns;
    counter latency_ns; /* summed, from arrival to result */
};

/* Adds all but `in_flight`, which is not a sum over time. */
static inline void usage_add_ended(struct usage *sum, const struct usage *usage)
{
    counter_add(&sum->requests, counter_get(&usage->requests));
    counter_add(&sum->failed, counter_get(&usage->failed));
    counter_add(&sum->device_ns, counter_get(&usage->device_ns));
    counter_add(&sum->latency_ns, counter_get(&usage->latency_ns));
}
