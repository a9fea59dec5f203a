/* Making and freeing what a daemon holds for the client. `results` may be NULL if there is no `device`. */
#pragma once

#include "client/lib/connection.h"

/* Asks the daemon for an object, and describes the device that the reply names unless `device` is NULL. On
 * success the proxy joins the client. It takes the lock. */
attnd_status proxy_create(attnd_client *client, struct proxy *proxy, struct outgoing *outgoing,
                          struct results *results, attnd_device *device, attnd_error *error);

/* Asks for the object again, from a later daemon. It needs the lock. */
attnd_status proxy_recreate(struct proxy *proxy, struct outgoing *outgoing, struct results *results,
                            attnd_error *error);

/* Frees the object, in the daemon too. It takes the lock. */
void proxy_free(struct proxy *proxy);

/* Frees all of them, here only. */
void proxies_destroy(attnd_client *client);
