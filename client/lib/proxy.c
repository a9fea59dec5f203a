#include "client/lib/proxy.h"

#include "os/clock.h"
#include "proto/op/error.h"

attnd_status proxy_recreate(struct proxy *proxy, const struct outgoing *outgoing, struct results *results,
                            attnd_error *error)
{
    attnd_request request = {0};

    TRY(request_send(proxy->client, outgoing, &request, error));

    uint64_t generation = proxy->client->generation;
    request_await(&request, CLOCK_NEVER);
    TRY(request_outcome(&request, error));

    /* Another thread may have seen this daemon go, and told the next one of everything but this. */
    if (generation != proxy->client->generation)
        return requests_explain_interruption(proxy->client, error);
    *results = request.results;
    *proxy->id = results->handle;
    proxy->generation = generation;
    return ATTND_OK;
}

attnd_status proxy_create(attnd_client *client, struct proxy *proxy, const struct outgoing *outgoing,
                          struct results *results, attnd_error *error)
{
    proxy->client = client;
    TRY(proxy_recreate(proxy, outgoing, results, error));
    list_append(&client->proxies, &proxy->link);
    return ATTND_OK;
}

attnd_status proxy_check(const attnd_client *client, const char *field, const struct proxy *proxy,
                         attnd_error *error)
{
    if (proxy->client != client)
        return error_set(error, ATTND_NOT_FOUND, "%s: its handle belongs to another client", field);
    if (proxy->generation != client->generation)
        return error_set(error, ATTND_LOST,
                         "%s: was lost when the daemon restarted; free it and make it again", field);
    return ATTND_OK;
}

static attnd_status proxy_restore(struct proxy *proxy, attnd_error *error)
{
    if (proxy->kind == HANDLE_QUEUE)
        return queue_restore(CONTAINER_OF(proxy, struct queue, proxy), error);
    if (proxy->kind == HANDLE_BUFFER)
        return buffer_restore(CONTAINER_OF(proxy, struct buffer, proxy), error);
    return ATTND_OK;
}

attnd_status proxies_restore(attnd_client *client, attnd_error *error)
{
    list_for_each (struct proxy, proxy, &client->proxies, link) {
        attnd_error refusal = ATTND_ERROR_INIT;
        attnd_status status = proxy_restore(proxy, &refusal);

        if (client->socket == OS_NO_SOCKET)
            return requests_explain_interruption(client, error);
        if (status == ATTND_QUOTA || status == ATTND_NO_MEMORY || status == ATTND_SYSTEM)
            return error_set(error, status, "cannot reconnect yet: %s", refusal.message);
    }
    return ATTND_OK;
}

static void proxy_destroy(struct proxy *proxy)
{
    switch (proxy->kind) {
    case HANDLE_BUFFER:
        buffer_destroy(CONTAINER_OF(proxy, struct buffer, proxy));
        break;
    case HANDLE_QUEUE:
        free(CONTAINER_OF(proxy, struct queue, proxy));
        break;
    case HANDLE_SEQUENCE:
        free(CONTAINER_OF(proxy, struct sequence, proxy));
        break;
    case HANDLE_PREPARED:
        prepared_destroy(proxy);
        break;
    }
}

/* In a forked child it does nothing, and attnd_disconnect() frees the object. */
void proxy_free(struct proxy *proxy)
{
    attnd_client *client = proxy->client;
    struct arguments arguments = {0};

    if (client_enter(client, NULL) != ATTND_OK)
        return;
    list_remove(&proxy->link);
    if (proxy->generation == client->generation)
        request_call(client, &(struct outgoing){VERB_FREE, &arguments, .handle = proxy}, NULL, NULL);
    client_leave(client, ATTND_OK);
    proxy_destroy(proxy);
}

void proxies_destroy(attnd_client *client)
{
    list_for_each_safe (struct proxy, proxy, &client->proxies, link)
        proxy_destroy(proxy);
}
