/* Making and freeing what a daemon holds for the client: queues, buffers, sequences and prepared ops. */
#pragma once

#include "client/lib/connection.h"

/* These need the lock. */

/* Asks the daemon for an object. On success the proxy, whose type and id must be set, joins the client. */
attnd_status proxy_create(attnd_client *client, struct proxy *proxy, const struct outgoing *outgoing,
                          struct results *results, attnd_error *error);

/* Asks for the object again, from a later daemon. */
attnd_status proxy_recreate(struct proxy *proxy, const struct outgoing *outgoing, struct results *results,
                            attnd_error *error);

/* These take it, or need none. */

/* Frees the object, in the daemon too. */
void proxy_free(struct proxy *proxy);

/* Frees all of them, here only. */
void proxies_destroy(attnd_client *client);
