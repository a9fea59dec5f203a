#include "daemon/server/closer.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/clock.h"

#define FREE_TIMEOUT_NS NS_PER_S

/* Ignored by default, and otherwise sent only to the owner of a socket with urgent data. */
#define INTERRUPTION SIGURG

struct closing {
    struct list link;
    int fd;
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

static void on_interruption(int number)
{
    (void)number;
}

struct closer *closer_new(struct account *account, enum resource resource)
{
    struct closer *closer = calloc(1, sizeof *closer);

    if (!closer)
        return NULL;
    sigaction(INTERRUPTION, &(struct sigaction){.sa_handler = on_interruption, .sa_flags = SA_RESTART}, NULL);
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
        pthread_kill(closer->thread, INTERRUPTION);
    pthread_mutex_unlock(&closer->lock);
    return has_thread;
}

bool closer_free(struct closer *closer)
{
    if (!closer)
        return true;
    for (uint64_t start = clock_ns(); closer_interrupt(closer); usleep(1000))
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
        close(closing->fd);
        charge_repay(&closing->charge);
        free(closing);
    }
    return NULL;
}

/* Needs the lock. Returns whether a thread will see to what is waiting. */
static bool closer_wake(struct closer *closer)
{
    if (closer->has_thread) {
        pthread_kill(closer->thread, INTERRUPTION);
    } else if (pthread_create(&closer->thread, NULL, closer_main, closer) == 0) {
        pthread_detach(closer->thread);
        closer->has_thread = true;
    }
    return closer->has_thread;
}

/* Without memory or a thread, the caller closes it and may block. */
void closer_close(struct closer *closer, int fd)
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
        close(fd);
    }
}
