#include "daemon/engine/usage.h"

#include "base/macros.h"

void usage_begin(const struct usage_scope *scope, struct trace_event *op)
{
    op->started_ns = op->device_ns = op->copy_in_ns = op->copy_out_ns = 0;
    op->batch = 1;
    for (size_t i = 0; i < ARRAY_SIZE(scope->levels); i++)
        counter_add(&scope->levels[i]->in_flight, 1);
}

void usage_bill(const struct usage_scope *scope, struct trace_event *op, uint64_t device_ns)
{
    op->device_ns += device_ns;
    for (size_t i = 0; i < ARRAY_SIZE(scope->levels); i++)
        counter_add(&scope->levels[i]->device_ns, device_ns);
}

void usage_end(const struct usage_scope *scope, struct trace_event op, attnd_status status, uint64_t now)
{
    const uint64_t latency_ns = MAX(now, op.arrived_ns) - op.arrived_ns;
    unsigned bucket = 0;

    for (size_t i = 0; i < ARRAY_SIZE(scope->levels); i++) {
        counter_add(&scope->levels[i]->in_flight, (uint64_t)-1);
        counter_add(&scope->levels[i]->requests, 1);
        counter_add(&scope->levels[i]->failed, status != ATTND_OK);
        counter_add(&scope->levels[i]->latency_ns, latency_ns);
    }
    while (bucket < LATENCY_BUCKETS - 1 && latency_ns > LATENCY_FIRST_NS << bucket)
        bucket++;
    counter_add(&scope->device->latencies[bucket], 1);

    op.status = status;
    op.ended_ns = op.arrived_ns + latency_ns;
    op.started_ns = op.started_ns ? op.started_ns : op.ended_ns;
    trace_record(&scope->device->trace, &op);
}
