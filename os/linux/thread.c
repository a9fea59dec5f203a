#include "os/thread.h"

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>

#include "base/cleanup.h"
#include "os/clock.h"

#define CORES_MAX 8192 /* as many as Linux can have */

/* Ignored by default, and otherwise sent only to the owner of a socket with urgent data. */
#define INTERRUPTION SIGURG

struct cores {
    cpu_set_t sets[CORES_MAX / CPU_SETSIZE];
};

void thread_yield(void)
{
    sched_yield();
}

void thread_sleep(uint64_t ns)
{
    struct timespec duration = clock_timespec(ns);

    nanosleep(&duration, NULL);
}

unsigned thread_available_cores(void)
{
    struct cores allowed;

    if (sched_getaffinity(0, sizeof allowed, allowed.sets) != 0)
        return 1;
    return (unsigned)CPU_COUNT_S(sizeof allowed, allowed.sets);
}

/* The list is like "0-15,32-47". */
static void cores_add_list(struct cores *cores, const char *list)
{
    for (char *end;; list = end + 1) {
        unsigned long first = strtoul(list, &end, 10), last = first;

        if (end == list)
            return;
        if (*end == '-')
            last = strtoul(end + 1, &end, 10);
        for (unsigned long core = first; core <= last && core < CORES_MAX; core++)
            CPU_SET_S(core, sizeof *cores, cores->sets);
        if (*end != ',')
            return;
    }
}

static void cores_add_local(struct cores *cores, const char *pci_address)
{
    AUTO_FREE char *list = NULL;
    char path[PATH_MAX];
    size_t capacity = 0;

    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/local_cpulist", pci_address);

    FILE *file = fopen(path, "re");
    if (!file)
        return;
    if (getline(&list, &capacity, file) > 0)
        cores_add_list(cores, list);
    fclose(file);
}

void thread_confine_near(pthread_t thread, const char *pci_address)
{
    struct cores allowed, near = {0};

    if (pthread_getaffinity_np(thread, sizeof allowed, allowed.sets) != 0)
        return;
    cores_add_local(&near, pci_address);
    CPU_AND_S(sizeof near, near.sets, near.sets, allowed.sets);
    if (CPU_COUNT_S(sizeof near, near.sets) > 0)
        pthread_setaffinity_np(thread, sizeof near, near.sets);
}

static void on_interruption(int number)
{
    (void)number;
}

void thread_interrupt(pthread_t thread)
{
    sigaction(INTERRUPTION, &(struct sigaction){.sa_handler = on_interruption, .sa_flags = SA_RESTART}, NULL);
    pthread_kill(thread, INTERRUPTION);
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t until_ns)
{
    struct timespec until = clock_timespec(until_ns);

    return (until_ns == CLOCK_NEVER ? pthread_cond_wait(condition, lock)
                                    : pthread_cond_timedwait(condition, lock, &until)) == 0;
}
