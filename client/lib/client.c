#include "client/lib/client.h"

#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/wire/message.h"

#define ASK_INTERVAL_NS (50 * NS_PER_MS)

attnd_status client_lock(attnd_client *client, attnd_error *error)
{
    if (!client)
        return error_set(error, ATTND_INVALID, "client: is NULL");
    if (client->pid != process_id())
        return error_set(error, ATTND_INVALID,
                         "client: was connected before fork(); connect again in the child");
    pthread_mutex_lock(&client->lock);
    return ATTND_OK;
}

attnd_status client_enter(attnd_client *client, attnd_error *error)
{
    TRY(client_lock(client, error));

    attnd_status status = client_await_connection(client, error);
    return status == ATTND_OK ? ATTND_OK : client_leave(client, status);
}

attnd_request *client_first_finished(attnd_client *client)
{
    list_for_each (attnd_request, request, &client->finished, link)
        if (request->is_submitted)
            return request;
    return NULL;
}

static void client_update_poller(attnd_client *client)
{
    if (client->poller.handle != OS_NO_HANDLE)
        poller_set_signalled(&client->poller, client_first_finished(client) != NULL);
}

void client_wait_for_change(attnd_client *client, uint64_t until_ns)
{
    client_update_poller(client);
    condition_wait(&client->changed, &client->lock, until_ns);
}

attnd_status client_leave(attnd_client *client, attnd_status status)
{
    client_update_poller(client);
    pthread_mutex_unlock(&client->lock);
    return status;
}

struct wait wait_begin(const attnd_client *client)
{
    uint64_t now = client->keep_waiting ? clock_ns() : 0;

    return (struct wait){now, client->keep_waiting ? now + ASK_INTERVAL_NS : CLOCK_NEVER};
}

attnd_status wait_continue(attnd_client *client, struct wait *wait, attnd_error *error)
{
    if (!client->keep_waiting || clock_ns() < wait->ask_ns)
        return ATTND_OK;
    client_leave(client, ATTND_OK);

    bool goes_on = client->keep_waiting(client->context, clock_ns() - wait->start_ns);
    pthread_mutex_lock(&client->lock);
    wait->ask_ns = clock_ns() + ASK_INTERVAL_NS;
    if (goes_on)
        return ATTND_OK;
    return error_set(error, ATTND_CANCELLED, "gave up after %.1f s with no answer from the daemon on %s",
                     (double)(clock_ns() - wait->start_ns) / NS_PER_S, client->address.path);
}

attnd_status client_await_connection(attnd_client *client, attnd_error *error)
{
    if (!client->is_connecting)
        return ATTND_OK;
    if (pthread_equal(client->connector, pthread_self()))
        return error_set(error, ATTND_INVALID, "client: keep_waiting cannot use it while it is connecting");
    for (struct wait wait = wait_begin(client); client->is_connecting;) {
        client_wait_for_change(client, wait.ask_ns);
        TRY(wait_continue(client, &wait, error));
    }
    return ATTND_OK;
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

void client_close_socket(attnd_client *client)
{
    if (client->socket != OS_NO_SOCKET && client->pid == process_id())
        socket_hang_up(client->socket);
    socket_close(&client->socket);
}

/* One of hello's results, valid until the lock is dropped; NULL if it is not there. */
static const msgpack_object *client_find_in_hello_reply(attnd_client *client, const char *key,
                                                        msgpack_object_type type)
{
    struct reply_message reply;
    msgpack_object message;

    if (wire_parse(&client->parser, client->hello_reply, client->hello_reply_bytes, &message, NULL) !=
            ATTND_OK ||
        message_get_reply(&message, &reply, NULL) != ATTND_OK)
        return NULL;

    const msgpack_object *value = wire_find(reply.results, key);
    return value && value->type == type ? value : NULL;
}

attnd_status client_get_device(attnd_client *client, uint32_t index, attnd_device *device, attnd_error *error)
{
    const msgpack_object *devices = client_find_in_hello_reply(client, "devices", MSGPACK_OBJECT_ARRAY);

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
        wire_find(client_find_in_hello_reply(client, "limits", MSGPACK_OBJECT_MAP), name);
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

    const msgpack_object *features = client_find_in_hello_reply(client, "features", MSGPACK_OBJECT_ARRAY);
    for (uint32_t i = 0; features && i < features->via.array.size; i++)
        has |= wire_is_string(&features->via.array.ptr[i], name);
    client_leave(client, ATTND_OK);
    return has;
}
