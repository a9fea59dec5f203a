/* How much the prefix cache may hold in memory. The main thread sets the limits, and any thread may read
 * them. UINT64_MAX is no limit. */
#pragma once

#include "daemon/counters.h"

struct cache_limits {
    counter device_bytes; /* one user's unused prefixes on one device */
    counter host_bytes;   /* one user's prefixes in host memory */
    counter idle_ns;      /* after this long without a use, a prefix leaves the device */
};
