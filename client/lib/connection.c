#include "client/lib/connection.h"

#include "os/clock.h"
#include "proto/op/error.h"

#define RETRY_NS (10 * NS_PER_MS)

static attnd_status open_socket(attnd_client *client, attnd_error *error)
{
    struct wait wait = wait_begin(client);
    attnd_status status;

    while ((status = socket_connect(&client->address, &client->socket, error)) == ATTND_PENDING) {
        client_wait_for_change(client, clock_ns() + RETRY_NS);
        TRY(wait_continue(client, &wait, error));
    }
    TRY(status);
    client->close_reason.status = ATTND_OK;
    return poller_add(&client->poller, client->socket, error);
}

/* A refusal for lack of memory or quota fails, so that the next call tries again. An object that is refused
 * for any other reason is lost. */
static attnd_status restore_proxies(attnd_client *client, attnd_error *error)
{
    list_for_each (struct proxy, proxy, &client->proxies, link) {
        attnd_error refusal = ATTND_ERROR_INIT;
        attnd_status status = proxy->restore ? proxy->restore(proxy, &refusal) : ATTND_OK;

        if (client->socket == OS_NO_SOCKET)
            return requests_explain_interruption(client, error);
        if (status == ATTND_QUOTA || status == ATTND_NO_MEMORY || status == ATTND_SYSTEM ||
            status == ATTND_CANCELLED)
            return error_set(error, status, "cannot reconnect yet: %s", refusal.message);
    }
    return ATTND_OK;
}

static attnd_status send_hello(attnd_client *client, attnd_error *error)
{
    struct queue *first = &client->first_queue;
    attnd_request hello = {0};

    TRY(open_socket(client, error));
    TRY(request_send(client, &(struct outgoing){VERB_HELLO, .arguments = client->hello}, &hello, error));
    TRY(request_complete(&hello, error));
    TRY(client_get_device(client, hello.results.device, &first->device, error));

    /* With a later daemon, the first queue is on the same device. */
    memcpy(client->hello.device, first->device.name, sizeof client->hello.device);
    return restore_proxies(client, error);
}

attnd_status connection_ensure(attnd_client *client, attnd_error *error)
{
    if (client->socket != OS_NO_SOCKET)
        return ATTND_OK;
    client->is_connecting = true;
    client->connector = pthread_self();

    attnd_status status = send_hello(client, error);
    if (status != ATTND_OK && client->socket != OS_NO_SOCKET)
        requests_hang_up(client);
    client->is_connecting = false;
    pthread_cond_broadcast(&client->changed);
    return status;
}

attnd_status connection_send(attnd_client *client, struct outgoing *outgoing, attnd_request *request,
                             attnd_error *error)
{
    /* What a daemon held has gone with it, so a `free` is no reason to start or wait for the next. */
    bool may_reconnect = !client->is_connecting && outgoing->verb != VERB_FREE;
    attnd_status status = request_send(client, outgoing, request, error);

    if (!may_reconnect || status == ATTND_CANCELLED ||
        (status != ATTND_INTERRUPTED && client->socket != OS_NO_SOCKET))
        return status;
    TRY(client_await_connection(client, error));
    TRY(connection_ensure(client, error));
    return request_send(client, outgoing, request, error);
}

attnd_status connection_call(attnd_client *client, struct outgoing *outgoing, struct results *results,
                             attnd_error *error)
{
    attnd_request request = {0};

    TRY(connection_send(client, outgoing, &request, error));
    TRY(request_complete(&request, error));
    if (results)
        *results = request.results;
    return ATTND_OK;
}

attnd_status connection_lock_and_call(attnd_client *client, struct outgoing *outgoing,
                                      struct results *results, attnd_error *error)
{
    TRY(client_enter(client, error));
    return client_leave(client, connection_call(client, outgoing, results, error));
}
