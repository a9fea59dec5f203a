#include "proto/wire/lane.h"

#include "os/futex.h"

void lane_sleep(struct lane *lane, uint32_t stale, uint64_t timeout_ns)
{
    futex_wait_shared(&lane->completed, stale, &lane->client_sleeps, timeout_ns);
}

void lane_complete(struct lane *lane, uint32_t run)
{
    atomic_store(&lane->completed, run);
    futex_wake_shared(&lane->completed, &lane->client_sleeps);
}
