#include "os/futex.h"

#include <stdatomic.h>
#include <stdio.h>

#include "os/windows/win32.h"

void futex_wait(_Atomic uint32_t *word, uint32_t stale)
{
    WaitOnAddress((void *)word, &stale, sizeof stale, INFINITE);
}

void futex_wake_all(_Atomic uint32_t *word)
{
    WakeByAddressAll((void *)word);
}

/* WaitOnAddress() does not cross processes. So the sleeper waits on an event that is named for its thread,
 * and leaves the thread's id for the waker. */
struct event_name {
    char string[32];
};

static struct event_name event_name_of(uint32_t thread)
{
    struct event_name name;

    snprintf(name.string, sizeof name.string, "Global\\attnd-wake-%u", thread);
    return name;
}

void futex_wait_shared(_Atomic uint32_t *word, uint32_t stale, _Atomic uint32_t *sleeper, uint64_t timeout_ns)
{
    const uint32_t thread = GetCurrentThreadId();
    AUTO_CLOSE_WIN32 HANDLE event = CreateEventA(NULL, FALSE, FALSE, event_name_of(thread).string);

    if (!event) {
        Sleep(1);
        return;
    }
    atomic_store(sleeper, thread);
    if (atomic_load(word) == stale)
        WaitForSingleObject(event, win32_milliseconds(timeout_ns));
    atomic_store(sleeper, 0);
}

void futex_wake_shared(_Atomic uint32_t *word, const _Atomic uint32_t *sleeper)
{
    const uint32_t thread = atomic_load(sleeper);
    AUTO_CLOSE_WIN32 HANDLE event =
        thread ? OpenEventA(EVENT_MODIFY_STATE, FALSE, event_name_of(thread).string) : NULL;

    (void)word;
    if (event)
        SetEvent(event);
}
