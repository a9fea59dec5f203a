#include "daemon/engine/engine.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/clock.h"
#include "proto/op/error.h"

static void *cleanup_main(void *context)
{
    struct engine *engine = context;
    struct list tasks;

    list_init(&tasks);
    while (!atomic_load(&engine->is_stopping)) {
        mailbox_wait(&engine->cleanup, CLOCK_NEVER);
        mailbox_take(&engine->cleanup, &tasks);
        list_for_each (struct task, task, &tasks, link)
            task->run(task);
        if (!list_is_empty(&tasks))
            mailbox_post_all(&engine->finished, &tasks);
    }
    return NULL;
}

attnd_status engine_init(struct engine *engine, uint64_t hang_ns, attnd_error *error)
{
    *engine = (struct engine){.hang_ns = hang_ns, .objects.cleanup = &engine->cleanup};
    account_init(&engine->total, 0, NULL);
    list_init(&engine->accounts);
    mailbox_init(&engine->finished);
    mailbox_init(&engine->cleanup);
    errno = pthread_create(&engine->cleanup_thread, NULL, cleanup_main, engine);
    return errno ? error_from_errno(error, "cannot start a thread") : ATTND_OK;
}

void engine_stop(struct engine *engine)
{
    atomic_store(&engine->is_stopping, true);
    for (unsigned i = 0; i < engine->worker_count; i++)
        worker_free(engine->workers[i]);
    disk_close(TAKE(engine->disk));
    mailbox_post_all(&engine->cleanup, NULL);
    pthread_join(engine->cleanup_thread, NULL);
}

void engine_destroy(struct engine *engine)
{
    list_for_each_safe (struct account, account, &engine->accounts, link)
        free(account);
    mailbox_destroy(&engine->cleanup);
    mailbox_destroy(&engine->finished);
}

attnd_status engine_add_device(struct engine *engine, enum device_backend backend, unsigned ordinal,
                               const struct device_options *options, attnd_error *error)
{
    const unsigned index = engine->worker_count;
    const struct worker_setup setup = {backend,
                                       ordinal,
                                       options,
                                       index,
                                       &engine->finished,
                                       engine->hang_ns,
                                       &engine->cache_limits,
                                       engine->disk,
                                       engine->save_ns};

    if (index == LIMIT_DEVICES)
        return error_set(error, ATTND_UNSUPPORTED, "one daemon serves at most %d devices", LIMIT_DEVICES);
    TRY(worker_new(&setup, &engine->workers[index], error));
    engine->objects.workers[index] = &engine->workers[index]->inbox;
    engine->objects.device_count = ++engine->worker_count;
    return ATTND_OK;
}

static bool worker_is_less_loaded(const struct worker *a, const struct worker *b)
{
    uint64_t a_waiting = counter_get(&a->usage.ops.in_flight),
             b_waiting = counter_get(&b->usage.ops.in_flight);

    return a_waiting + a->queue_count < b_waiting + b->queue_count;
}

static attnd_status engine_refuse_device(const struct engine *engine, const char *field, const char *name,
                                         attnd_error *error)
{
    char names[LIMIT_DEVICES * (sizeof engine->workers[0]->device->info.name + 2)] = "";
    size_t length = 0;

    for (unsigned i = 0; i < engine->worker_count; i++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                                   engine->workers[i]->device->info.name);
    return error_set(error, ATTND_NOT_FOUND, "%s: this daemon has no \"%s\"; it serves %s", field, name,
                     names);
}

/* An integrated GPU has a small part of a card's speed, and a client's caches would stay on it. */
static bool engine_passes_over(const struct engine *engine, const struct device_info *info)
{
    for (unsigned i = 0; info->is_integrated && i < engine->worker_count; i++)
        if (!engine->workers[i]->device->info.shares_host_memory)
            return true;
    return false;
}

attnd_status engine_find_device(struct engine *engine, const char *field, const char *name,
                                struct worker **worker, attnd_error *error)
{
    *worker = NULL;
    for (unsigned i = 0; i < engine->worker_count; i++) {
        const struct device_info *info = &engine->workers[i]->device->info;
        bool suits = *name ? strcasecmp(name, info->name) == 0 || strcasecmp(name, info->pci_address) == 0
                           : !engine_passes_over(engine, info);

        if (suits && (!*worker || worker_is_less_loaded(engine->workers[i], *worker)))
            *worker = engine->workers[i];
    }
    return *worker ? ATTND_OK : engine_refuse_device(engine, field, name, error);
}

struct account *engine_account(struct engine *engine, os_user uid)
{
    list_for_each (struct account, account, &engine->accounts, link)
        if (account->uid == uid)
            return account;

    struct account *account = malloc(sizeof *account);
    if (!account)
        return NULL;
    account_init(account, uid, &engine->total);
    list_append(&engine->accounts, &account->link);
    return account;
}

void engine_collect(struct engine *engine)
{
    struct list tasks;
    struct task *task;

    list_init(&tasks);
    mailbox_take(&engine->finished, &tasks);
    while ((task = list_first(&tasks, struct task, link))) {
        list_remove(&task->link);
        task->finish(task);
    }
}

/* After a long gap between checks the whole process may have been frozen, as it is around a suspend, and that
 * time does not count towards a worker's timeout. */
attnd_status engine_check_health(struct engine *engine, attnd_error *error)
{
    uint64_t now = clock_ns();

    if (now - engine->checked_ns > engine->hang_ns / 2)
        engine->watching_since_ns = now;
    engine->checked_ns = now;
    for (unsigned i = 0; i < engine->worker_count; i++)
        TRY(worker_check_health(engine->workers[i], engine->watching_since_ns, now, error));
    return ATTND_OK;
}
