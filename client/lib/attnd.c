/* Making and freeing a client, and the functions that need none. */
#include <stdio.h>

#include "client/lib/fork.h"
#include "client/lib/proxy.h"
#include "client/lib/queue.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/op/tensor.h"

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
    client->keep_waiting = options.keep_waiting;
    client->context = options.context;
    client->hello.reports_only = options.reports_only;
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
    fork_track(client);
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
        /* Past a quota, the daemon waits only briefly for hello, and a busy machine can make it late. */
        unsigned attempts = made->hello.reports_only ? 10 : 1;

        pthread_mutex_lock(&made->lock);
        do
            status = connection_ensure(made, error);
        while (status == ATTND_QUOTA && --attempts > 0);
        status = client_leave(made, status);
    }
    if (status == ATTND_OK)
        *client = made;
    else
        attnd_disconnect(made);
    return status;
}

void attnd_disconnect(attnd_client *client)
{
    if (!client)
        return;
    fork_untrack(client);
    client_close_socket(client);
    poller_close(&client->poller);
    requests_destroy(client);
    proxies_destroy(client);
    if (client->pid == process_id()) {
        pthread_cond_destroy(&client->changed);
        pthread_mutex_destroy(&client->lock);
    }
    wire_parser_destroy(&client->parser);
    free(client->hello_reply);
    free(client);
}
