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
    const struct queue *queue = proxy->object;
    struct outgoing outgoing = {.verb = VERB_QUEUE_NEW};

    TRY(queue_describe(&outgoing.arguments, queue->device.name, queue->priority, error));
    return proxy_recreate(proxy, &outgoing, NULL, error);
}

attnd_status attnd_queue_new(attnd_client *client, const char *device, attnd_priority priority,
                             attnd_queue **queue, attnd_error *error)
{
    AUTO_FREE struct queue *made = malloc(sizeof *made);
    struct outgoing outgoing = {.verb = VERB_QUEUE_NEW};
    struct results results;

    if (!made)
        return error_no_memory(error);
    *made = (struct queue){.proxy = {made, &made->wire.id, .restore = queue_restore}, .priority = priority};
    TRY(queue_describe(&outgoing.arguments, device, priority, error));
    TRY(proxy_create(client, &made->proxy, &outgoing, &results, &made->device, error));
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
    return connection_lock_and_call(client, &(struct outgoing){VERB_SYNC, .queue = queue_proxy(queue)}, NULL,
                                    error);
}
