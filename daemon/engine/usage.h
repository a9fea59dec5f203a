/* Accounting for ops: each is counted for its queue, its user and its device. The device's worker writes the
 * counters, and any thread may read them. */
#pragma once

#include "daemon/counters.h"
#include "daemon/engine/trace.h"

/* Bucket n counts latencies up to LATENCY_FIRST_NS << n, and the last counts all that are longer. */
#define LATENCY_BUCKETS 24
#define LATENCY_FIRST_NS 8000ULL

struct device_usage {
    struct usage ops;
    counter launches;
    counter latencies[LATENCY_BUCKETS];
    struct trace trace;
};

/* Where one queue's ops are counted. */
struct usage_scope {
    struct usage *levels[3]; /* the queue's, the user's and the device's */
    struct device_usage *device;
};

/* `op` holds the times of one run of an op, from its arrival. */
void usage_begin(const struct usage_scope *scope, struct trace_event *op);
void usage_bill(const struct usage_scope *scope, struct trace_event *op, uint64_t device_ns);
void usage_end(const struct usage_scope *scope, struct trace_event op, attnd_status status, uint64_t now);
