#include "os/thread.h"

#include "base/macros.h"
#include "os/clock.h"
#include "os/windows/win32.h"

#define NS_PER_TIMER_TICK 100

/* Older headers lack it. */
#ifndef CREATE_WAITABLE_TIMER_HIGH_RESOLUTION
#define CREATE_WAITABLE_TIMER_HIGH_RESOLUTION 2
#endif

void thread_yield(void)
{
    SwitchToThread();
}

/* Sleep() may last a whole tick of the scheduler, which is 15.6 ms. */
void thread_sleep(uint64_t ns)
{
    AUTO_CLOSE_WIN32 HANDLE timer =
        CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS);
    const LARGE_INTEGER from_now = {.QuadPart = -(LONGLONG)DIV_UP(ns, NS_PER_TIMER_TICK)};

    if (timer && SetWaitableTimer(timer, &from_now, 0, NULL, NULL, FALSE))
        WaitForSingleObject(timer, INFINITE);
    else
        Sleep(win32_milliseconds(ns));
}

/* Of the process's own group, which has at most 64. */
unsigned thread_available_cores(void)
{
    DWORD_PTR allowed = 0, present;

    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
    return allowed ? (unsigned)__builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

/* Windows places the threads. */
void thread_confine_near(pthread_t thread, const char *pci_address)
{
    (void)thread, (void)pci_address;
}

void thread_interrupt(pthread_t thread)
{
    CancelSynchronousIo(pthread_gethandle(thread));
}

void condition_init(pthread_cond_t *condition)
{
    pthread_cond_init(condition, NULL);
}

/* winpthreads takes a deadline only by the wall clock, and counts whole milliseconds. */
bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t until_ns)
{
    if (until_ns == CLOCK_NEVER)
        return pthread_cond_wait(condition, lock) == 0;

    const uint64_t now = clock_ns();
    const struct timespec left = clock_timespec(win32_milliseconds(until_ns - now) * NS_PER_MS);

    return now < until_ns &&
           (pthread_cond_timedwait_relative_np(condition, lock, &left) == 0 || clock_ns() < until_ns);
}
