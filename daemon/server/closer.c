#include "daemon/server/closer.h"

#include <stdlib.h>

#include "os/clock.h"
#include "os/thread.h"

#define FREE_TIMEOUT_NS NS_PER_S

struct closing {
    struct list link;
    os_handle fd;
    struct charge charge;
};

struct closer {
    struct account *account;
    enum resource resource;
    pthread_mutex_t lock;
    struct list waiting;
    bool has_thread; /* which ends when nothing is waiting */
    pthread_t thread;
};

struct closer *closer_new(struct account *account, enum resource resource)
{
    struct closer *closer = calloc(1, sizeof *closer);

    if (!closer)
        return NULL;
    closer->account = account;
    closer->resource = resource;
    pthread_mutex_init(&closer->lock, NULL);
    list_init(&closer->waiting);
    return closer;
}

/* Returns whether there was a thread to interrupt. */
static bool closer_interrupt(struct closer *closer)
{
    pthread_mutex_lock(&closer->lock);

    bool has_thread = closer->has_thread;
    if (has_thread)
        thread_interrupt(closer->thread);
    pthread_mutex_unlock(&closer->lock);
    return has_thread;
}

bool closer_free(struct closer *closer)
{
    if (!closer)
        return true;
    for (uint64_t start = clock_ns(); closer_interrupt(closer); thread_sleep(NS_PER_MS))
        if (clock_ns() - start > FREE_TIMEOUT_NS)
            return false;
    pthread_mutex_destroy(&closer->lock);
    free(closer);
    return true;
}

static struct closing *closer_next(struct closer *closer)
{
    pthread_mutex_lock(&closer->lock);

    struct closing *closing = list_first(&closer->waiting, struct closing, link);
    if (closing)
        list_remove(&closing->link);
    closer->has_thread = closing != NULL;
    pthread_mutex_unlock(&closer->lock);
    return closing;
}

static void *closer_main(void *context)
{
    struct closing *closing;

    while ((closing = closer_next(context))) {
        os_close(&closing->fd);
        charge_repay(&closing->charge);
        free(closing);
    }
    return NULL;
}

/* Needs the lock. Returns whether a thread will see to what is waiting. */
static bool closer_wake(struct closer *closer)
{
    if (closer->has_thread) {
        thread_interrupt(closer->thread);
    } else if (pthread_create(&closer->thread, NULL, closer_main, closer) == 0) {
        pthread_detach(closer->thread);
        closer->has_thread = true;
    }
    return closer->has_thread;
}

/* Without memory or a thread, the caller closes it and may block. */
void closer_close(struct closer *closer, os_handle fd)
{
    struct closing *closing = calloc(1, sizeof *closing);

    pthread_mutex_lock(&closer->lock);

    bool is_handed_over = closing && closer_wake(closer);
    if (is_handed_over) {
        closing->fd = fd;
        charge_force(&closing->charge, closer->account, closer->resource, 1);
        list_append(&closer->waiting, &closing->link);
    }
    pthread_mutex_unlock(&closer->lock);

    if (!is_handed_over) {
        free(closing);
        os_close(&fd);
    }
}
