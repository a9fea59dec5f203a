/* Threads, mutexes and condition variables are pthreads'. These are the calls that differ between systems. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* These act on the calling thread. */
void thread_yield(void);
void thread_sleep(uint64_t ns);
unsigned thread_available_cores(void);

/* Keeps a thread to the cores of a PCI device's NUMA node, among those that it may use now, so that a batch
 * scheduler's choice stands. */
void thread_confine_near(pthread_t thread, const char *pci_address);

/* Ends a wait that the thread is in and that cannot be resumed, such as for a socket to drain. It takes over
 * a signal, so it is not for libraries. */
void thread_interrupt(pthread_t thread);

/* A condition variable for condition_wait(). */
void condition_init(pthread_cond_t *condition);

/* `until_ns` is by clock_ns(), or is CLOCK_NEVER. Returns false once it has passed. */
bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t until_ns);
