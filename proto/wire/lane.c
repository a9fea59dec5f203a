#include "proto/wire/lane.h"

#include "os/futex.h"

void lane_sleep(struct lane *lane, uint32_t stale, uint64_t timeout_ns)
{
    atomic_store(&lane->client_sleeps, 1);
    futex_wait_shared(&lane->completed, stale, timeout_ns);
    atomic_store(&lane->client_sleeps, 0);
}

void lane_complete(struct lane *lane, uint32_t run)
{
    atomic_store(&lane->completed, run);
    if (atomic_load(&lane->client_sleeps))
        futex_wake_shared(&lane->completed);
}
