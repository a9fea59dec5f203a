#include "client/lib/queue.h"

#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"

attnd_status queue_describe(struct arguments *arguments, const char *device, attnd_priority priority,
                            attnd_error *error)
{
    if (priority != ATTND_BULK && priority != ATTND_INTERACTIVE)
        return error_set(error, ATTND_INVALID, "priority: %d is none of attnd_priority", priority);
    arguments->priority = priority == ATTND_INTERACTIVE ? PRIORITY_INTERACTIVE : PRIORITY_BULK;
    return argument_set_string("device", arguments->device, sizeof arguments->device, device ? device : "",
                               error);
}

static attnd_status queue_restore(struct proxy *proxy, attnd_error *error)
{
    const struct queue *queue = CONTAINER_OF(proxy, struct queue, proxy);
    struct arguments arguments = {0};
    struct results results;

    TRY(queue_describe(&arguments, queue->device.name, queue->priority, error));
    return proxy_recreate(proxy, &(struct outgoing){VERB_QUEUE_NEW, .arguments = &arguments}, &results,
                          error);
}

static void queue_destroy(struct proxy *proxy)
{
    free(CONTAINER_OF(proxy, struct queue, proxy));
}

static const struct proxy_type queue_type = {queue_restore, queue_destroy};

static attnd_status queue_create(attnd_client *client, struct queue *queue, const char *device,
                                 attnd_error *error)
{
    struct arguments arguments = {0};
    struct results results;

    TRY(queue_describe(&arguments, device, queue->priority, error));
    TRY(proxy_create(client, &queue->proxy, &(struct outgoing){VERB_QUEUE_NEW, .arguments = &arguments},
                     &results, error));

    attnd_status status = client_get_device(client, results.device, &queue->device, error);
    if (status != ATTND_OK)
        list_remove(&queue->proxy.link);
    return status;
}

attnd_status attnd_queue_new(attnd_client *client, const char *device, attnd_priority priority,
                             attnd_queue **queue, attnd_error *error)
{
    AUTO_FREE struct queue *made = malloc(sizeof *made);

    if (!made)
        return error_no_memory(error);
    *made = (struct queue){.proxy = {.type = &queue_type, .id = &made->wire.id}, .priority = priority};
    TRY(client_enter(client, error));
    TRY(client_leave(client, queue_create(client, made, device, error)));
    *queue = &TAKE(made)->wire;
    return ATTND_OK;
}

void attnd_queue_free(attnd_queue *queue)
{
    if (queue)
        proxy_free(&queue_of(queue)->proxy);
}

attnd_status attnd_queue_device(attnd_client *client, const attnd_queue *queue, attnd_device *device,
                                attnd_error *error)
{
    TRY(client_enter(client, error));

    const struct queue *own = queue ? queue_of(queue) : &client->first_queue;
    return client_leave(client, sized_write("device", device, &own->device, sizeof own->device, error));
}

attnd_status attnd_queue_sync(attnd_client *client, attnd_queue *queue, attnd_error *error)
{
    struct arguments arguments = {0};
    struct outgoing outgoing = {VERB_SYNC, &arguments, .queue = queue_proxy(queue)};

    TRY(client_enter(client, error));
    return client_leave(client, connection_call(client, &outgoing, NULL, error));
}
