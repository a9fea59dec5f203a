#include "os/futex.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/clock.h"

void futex_wait(_Atomic uint32_t *word, uint32_t stale)
{
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, stale, NULL, NULL, 0);
}

void futex_wake_all(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void futex_wait_shared(_Atomic uint32_t *word, uint32_t stale, _Atomic uint32_t *sleeper, uint64_t timeout_ns)
{
    struct timespec timeout = clock_timespec(timeout_ns);

    atomic_store(sleeper, 1);
    syscall(SYS_futex, word, FUTEX_WAIT, stale, &timeout, NULL, 0);
    atomic_store(sleeper, 0);
}

void futex_wake_shared(_Atomic uint32_t *word, const _Atomic uint32_t *sleeper)
{
    if (atomic_load(sleeper))
        syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}
