/* Requests, from being sent to being collected. Everything here needs the client's lock, and may drop it
 * while it waits. */
#pragma once

#include "client/lib/client.h"

/* What to send. Handles change when the daemon does, so they are looked up at the last moment. */
struct outgoing {
    enum verb verb;
    struct arguments arguments; /* an op has none */
    struct op *op;              /* in an op, `check` and `prepare` */
    const struct proxy *handle, *queue, *buffer, *sequence;
    const os_handle *memory; /* to share or to import */
};

/* Sends a request that is zeroed but for `is_submitted` and the last three fields, on the present connection.
 */
attnd_status request_send(attnd_client *client, struct outgoing *outgoing, attnd_request *request,
                          attnd_error *error);

/* ATTND_OK: the request is done, and collected. ATTND_PENDING: that time has come. ATTND_CANCELLED: the
 * program has given up. */
attnd_status request_await(attnd_request *request, uint64_t until_ns, attnd_error *error);

/* Waits for the outcome, or abandons the request if the program gives up. */
attnd_status request_complete(attnd_request *request, attnd_error *error);

/* Lets the caller free a request that it has not collected. An op is cancelled, and what the reply brings is
 * freed. */
void request_abandon(attnd_request *request);

/* Of a request that is done. */
attnd_status request_outcome(const attnd_request *request, attnd_error *error);

/* Sends a message that gets no reply, on the present connection only. */
attnd_status request_notify(attnd_client *client, struct outgoing *outgoing, attnd_error *error);

/* Delivers one reply, or waits until that time for one, or for another thread to deliver one. Returns false
 * if nothing came. */
bool requests_pump(attnd_client *client, uint64_t until_ns);

/* Whether an op on this queue has not ended, or has appended with a result that the program has not seen. */
bool requests_are_ahead(attnd_client *client, const struct queue *queue);

/* Ends the connection and every request on it. No other thread may be reading. */
void requests_hang_up(attnd_client *client);

/* Why the last connection ended. */
attnd_status requests_explain_interruption(const attnd_client *client, attnd_error *error);

void requests_destroy(attnd_client *client);
