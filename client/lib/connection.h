/* Connecting, and connecting again to a daemon that has restarted. These need the client's lock, and may drop
 * it. */
#pragma once

#include "client/lib/request.h"

/* Connects if there is no connection, and tells a new daemon of the queues and the host buffers. */
attnd_status connection_ensure(attnd_client *client, attnd_error *error);

/* As request_send(), but it reconnects if need be. */
attnd_status connection_send(attnd_client *client, struct outgoing *outgoing, attnd_request *request,
                             attnd_error *error);

/* Sends and waits. `results` may be NULL. */
attnd_status connection_call(attnd_client *client, struct outgoing *outgoing, struct results *results,
                             attnd_error *error);

/* Likewise, for a caller that does not have the lock. */
attnd_status connection_lock_and_call(attnd_client *client, struct outgoing *outgoing,
                                      struct results *results, attnd_error *error);
