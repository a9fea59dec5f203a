#include "client/lib/client.h"

#include <stdio.h>

#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "client/lib/request.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/op/tensor.h"
#include "proto/wire/message.h"

const char *attnd_version(void)
{
    return ATTND_VERSION;
}

const char *attnd_status_name(attnd_status status)
{
    return status_name(status);
}

const char *attnd_dtype_name(attnd_dtype dtype)
{
    return dtype_name(dtype);
}

size_t attnd_dtype_size(attnd_dtype dtype)
{
    return dtype_size(dtype);
}

attnd_status attnd_socket_path(char *path, size_t capacity, attnd_error *error)
{
    return socket_default_path(true, path, capacity, error);
}

attnd_status client_enter(attnd_client *client, attnd_error *error)
{
    if (!client)
        return error_set(error, ATTND_INVALID, "client: is NULL");
    if (client->pid != process_id())
        return error_set(error, ATTND_INVALID,
                         "client: was connected before fork(); connect again in the child");
    pthread_mutex_lock(&client->lock);
    while (client->is_connecting)
        pthread_cond_wait(&client->changed, &client->lock);
    return ATTND_OK;
}

attnd_status client_leave(attnd_client *client, attnd_status status)
{
    requests_update_poller(client);
    pthread_mutex_unlock(&client->lock);
    return status;
}

attnd_status attnd_poll_fd(attnd_client *client, int *fd, attnd_error *error)
{
    TRY(client_enter(client, error));

    attnd_status status = client->poller.handle == OS_NO_HANDLE
                              ? poller_open(&client->poller, client->socket, error)
                              : ATTND_OK;
    *fd = client->poller.handle;
    return client_leave(client, status);
}

static attnd_status client_open_socket(attnd_client *client, attnd_error *error)
{
    TRY(socket_connect(&client->address, &client->socket, error));
    client->parting.status = ATTND_OK;
    return poller_add(&client->poller, client->socket, error);
}

/* Closing alone would leave the connection to the children that this process has forked. */
static void client_close_socket(attnd_client *client)
{
    if (client->socket != OS_NO_SOCKET && client->pid == process_id())
        socket_hang_up(client->socket);
    socket_close(&client->socket);
}

void client_hang_up(attnd_client *client)
{
    poller_remove(&client->poller, client->socket);
    client_close_socket(client);
    client->generation++;
    requests_interrupt(client);
}

static attnd_status client_greet(attnd_client *client, attnd_error *error)
{
    struct queue *first = &client->first_queue;
    struct results results;

    TRY(client_open_socket(client, error));
    TRY(request_call(client, &(struct outgoing){VERB_HELLO, .arguments = &client->hello}, &results, error));
    TRY(client_get_device(client, results.device, &first->device, error));

    /* With a later daemon, the first queue is on the same device. */
    memcpy(client->hello.device, first->device.name, sizeof client->hello.device);
    return proxies_restore(client, error);
}

attnd_status client_ensure_connected(attnd_client *client, attnd_error *error)
{
    if (client->socket != OS_NO_SOCKET)
        return ATTND_OK;
    client->is_connecting = true;

    attnd_status status = client_greet(client, error);
    if (status != ATTND_OK && client->socket != OS_NO_SOCKET)
        client_hang_up(client);
    client->is_connecting = false;
    pthread_cond_broadcast(&client->changed);
    return status;
}

static attnd_status client_configure(attnd_client *client, const attnd_options *given, attnd_error *error)
{
    attnd_options options = {0};
    char path[sizeof client->address.path];

    if (given)
        TRY(sized_read("options", &options, sizeof options, given, SIZE_THROUGH(attnd_options, name), error));
    if (!options.socket)
        TRY(attnd_socket_path(path, sizeof path, error));
    TRY(socket_address_init(&client->address, options.socket ? options.socket : path, error));
    TRY(queue_describe(&client->hello, options.device, options.priority, error));
    client->hello.version = PROTOCOL_VERSION;
    snprintf(client->hello.name, sizeof client->hello.name, "%s",
             options.name ? options.name : process_name());
    return ATTND_OK;
}

static attnd_client *client_new(void)
{
    AUTO_FREE attnd_client *client = malloc(sizeof *client);

    if (!client)
        return NULL;
    memset(client, 0, offsetof(attnd_client, incoming));
    if (wire_parser_init(&client->parser, NULL) != ATTND_OK)
        return NULL;
    pthread_mutex_init(&client->lock, NULL);
    condition_init(&client->changed);
    client->pid = process_id();
    client->socket = OS_NO_SOCKET;
    client->poller = POLLER_CLOSED;
    list_init(&client->pending);
    list_init(&client->finished);
    list_init(&client->proxies);
    return TAKE(client);
}

attnd_status attnd_connect(const attnd_options *options, attnd_client **client, attnd_error *error)
{
    attnd_client *made = client_new();

    *client = NULL;
    if (!made)
        return error_no_memory(error);

    attnd_status status = client_configure(made, options, error);
    if (status == ATTND_OK) {
        pthread_mutex_lock(&made->lock);
        status = client_leave(made, client_ensure_connected(made, error));
    }
    if (status == ATTND_OK)
        *client = made;
    else
        attnd_disconnect(made);
    return status;
}

/* In a forked child the lock may be held by a thread that is not there, and the socket is the parent's too.
 * So this takes no lock and sends nothing. */
void attnd_disconnect(attnd_client *client)
{
    if (!client)
        return;
    client_close_socket(client);
    poller_close(&client->poller);
    requests_destroy(client);
    proxies_destroy(client);
    if (client->pid == process_id()) {
        pthread_cond_destroy(&client->changed);
        pthread_mutex_destroy(&client->lock);
    }
    wire_parser_destroy(&client->parser);
    free(client->greeting);
    free(client);
}

/* One of hello's results, valid until the lock is dropped; NULL if it is not there. */
static const msgpack_object *client_find_in_greeting(attnd_client *client, const char *key,
                                                     msgpack_object_type type)
{
    struct reply_message reply;
    msgpack_object message;

    if (wire_parse(&client->parser, client->greeting, client->greeting_bytes, &message, NULL) != ATTND_OK ||
        message_get_reply(&message, &reply, NULL) != ATTND_OK)
        return NULL;

    const msgpack_object *value = wire_find(reply.results, key);
    return value && value->type == type ? value : NULL;
}

attnd_status client_get_device(attnd_client *client, uint32_t index, attnd_device *device, attnd_error *error)
{
    const msgpack_object *devices = client_find_in_greeting(client, "devices", MSGPACK_OBJECT_ARRAY);

    if (!devices || index >= devices->via.array.size)
        return error_set(error, ATTND_NOT_FOUND, "index: the daemon has no device %u", index);
    *device = (attnd_device){.size = sizeof *device};
    return codec_get_results(&devices->via.array.ptr[index], &device_fields, VERB_HELLO, device, error);
}

attnd_status attnd_get_device(attnd_client *client, uint32_t index, attnd_device *device, attnd_error *error)
{
    attnd_device found;

    TRY(client_enter(client, error));
    TRY(client_leave(client, client_get_device(client, index, &found, error)));
    return sized_write("device", device, &found, sizeof found, error);
}

attnd_status attnd_get_limit(attnd_client *client, const char *name, uint64_t *value, attnd_error *error)
{
    TRY(client_enter(client, error));

    const msgpack_object *limit =
        wire_find(client_find_in_greeting(client, "limits", MSGPACK_OBJECT_MAP), name);
    if (!limit || limit->type != MSGPACK_OBJECT_POSITIVE_INTEGER)
        return client_leave(client,
                            error_set(error, ATTND_NOT_FOUND, "name: there is no limit \"%s\"", name));
    *value = limit->via.u64;
    return client_leave(client, ATTND_OK);
}

bool attnd_has_feature(attnd_client *client, const char *name)
{
    bool has = false;

    if (client_enter(client, NULL) != ATTND_OK)
        return false;

    const msgpack_object *features = client_find_in_greeting(client, "features", MSGPACK_OBJECT_ARRAY);
    for (uint32_t i = 0; features && i < features->via.array.size; i++)
        has |= wire_is_string(&features->via.array.ptr[i], name);
    client_leave(client, ATTND_OK);
    return has;
}
