#include "client/attnctl/clients.h"

#include <errno.h>
#include <stdatomic.h>

#include "os/futex.h"
#include "os/memory.h"
#include "os/thread.h"
#include "proto/op/error.h"

static struct {
    client_main *run;
    void *context;
    _Atomic uint32_t unready; /* clients, and the thread that starts them */
    atomic_uint running;
    atomic_bool is_abandoned;
} clients;

void *clients_memory_new(size_t bytes)
{
    return os_pages_new(bytes);
}

void clients_memory_free(void *memory, size_t bytes)
{
    os_pages_free(memory, bytes);
}

bool clients_await_others(bool is_ready)
{
    if (!is_ready)
        clients.is_abandoned = true;
    if (--clients.unready == 0)
        futex_wake_all(&clients.unready);
    for (uint32_t unready; (unready = clients.unready) > 0;)
        futex_wait(&clients.unready, unready);
    return !clients.is_abandoned;
}

static void *thread_main(void *index)
{
    clients.run(clients.context, (unsigned)(uintptr_t)index);
    clients.running--;
    return NULL;
}

static attnd_status start_thread(unsigned index, attnd_error *error)
{
    pthread_t thread;

    clients.unready++;
    clients.running++;
    errno = pthread_create(&thread, NULL, thread_main, (void *)(uintptr_t)index);
    if (errno) {
        clients.unready--;
        clients.running--;
        return error_from_errno(error, "cannot start client %u", index + 1);
    }
    pthread_detach(thread);
    return ATTND_OK;
}

attnd_status clients_start(unsigned count, client_main *run, void *context, attnd_error *error)
{
    attnd_status status = ATTND_OK;

    clients.run = run;
    clients.context = context;
    clients.unready = 1;
    for (unsigned i = 0; i < count && status == ATTND_OK && !clients.is_abandoned; i++)
        status = start_thread(i, error);
    clients_await_others(status == ATTND_OK);
    return status;
}

bool clients_have_ended(void)
{
    return clients.running == 0;
}
