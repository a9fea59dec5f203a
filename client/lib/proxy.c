#include "client/lib/proxy.h"

#include "proto/op/error.h"

attnd_status proxy_recreate(struct proxy *proxy, struct outgoing *outgoing, struct results *results,
                            attnd_error *error)
{
    attnd_request request = {0};

    TRY(connection_send(proxy->client, outgoing, &request, error));

    uint64_t generation = proxy->client->generation;
    TRY(request_complete(&request, error));

    /* Another thread may have seen this daemon go, and told the next one of everything but this. */
    if (generation != proxy->client->generation) {
        os_close(&request.results.fd);
        return requests_explain_interruption(proxy->client, error);
    }
    if (results)
        *results = request.results;
    *proxy->id = request.results.handle;
    proxy->generation = generation;
    return ATTND_OK;
}

attnd_status proxy_create(attnd_client *client, struct proxy *proxy, struct outgoing *outgoing,
                          struct results *results, attnd_device *device, attnd_error *error)
{
    TRY(client_enter(client, error));
    proxy->client = client;

    attnd_status status = proxy_recreate(proxy, outgoing, results, error);
    if (status == ATTND_OK && device)
        status = client_get_device(client, results->device, device, error);
    if (status == ATTND_OK)
        list_append(&client->proxies, &proxy->link);
    return client_leave(client, status);
}

static void proxy_destroy(struct proxy *proxy)
{
    if (proxy->release)
        proxy->release(proxy->object);
    free(proxy->object);
}

/* If it cannot enter, as in a forked child, attnd_disconnect() frees the object. It does not wait for a
 * daemon that the program has stopped waiting for. */
void proxy_free(struct proxy *proxy)
{
    attnd_client *client = proxy->client;
    struct outgoing outgoing = {VERB_FREE, .handle = proxy};

    if (client_enter(client, NULL) != ATTND_OK)
        return;
    list_remove(&proxy->link);
    if (proxy->generation == client->generation && client->abandoned_count > 0)
        request_notify(client, &outgoing, NULL);
    else if (proxy->generation == client->generation)
        connection_call(client, &outgoing, NULL, NULL);
    client_leave(client, ATTND_OK);
    proxy_destroy(proxy);
}

void proxies_destroy(attnd_client *client)
{
    list_for_each_safe (struct proxy, proxy, &client->proxies, link)
        proxy_destroy(proxy);
}
