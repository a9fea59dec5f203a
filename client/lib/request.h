/* Requests, from being sent to being collected. Everything here needs the client's lock, and may drop it
 * while it waits. */
#pragma once

#include "client/lib/client.h"

struct attnd_request {
    struct list link; /* in the client's pending, then in its finished until it is collected */
    attnd_client *client;
    uint32_t id;
    enum verb verb;
    bool is_submitted; /* by attnd_submit(): it is on the heap, and the program collects it */
    bool is_done;
    struct results results;
    attnd_error error;

    /* To keep later requests in order with it. Only to compare: they may have been freed. */
    const struct queue *queue;
    attnd_sequence *const *appended;
    uint32_t appended_count;
};

/* What to send. Handles change when the daemon does, so they are looked up at the last moment. */
struct outgoing {
    enum verb verb;
    struct arguments *arguments; /* NULL in an op */
    struct op *op;               /* in an op, `check` and `prepare` */
    const struct proxy *handle, *queue, *buffer, *sequence;
    const os_handle *memory; /* to share or to import */
};

/* Sends a request that is zeroed but for `is_submitted` and the last three fields. It reconnects if need be.
 */
attnd_status request_send(attnd_client *client, const struct outgoing *outgoing, attnd_request *request,
                          attnd_error *error);

/* Returns whether the request is done by that time. */
bool request_await(attnd_request *request, uint64_t until_ns);

/* Of a request that is done. */
attnd_status request_outcome(const attnd_request *request, attnd_error *error);

/* Sends and waits. `results` may be NULL. */
attnd_status request_call(attnd_client *client, const struct outgoing *outgoing, struct results *results,
                          attnd_error *error);

/* Sends a message that gets no reply, on the present connection only. */
void request_notify(attnd_client *client, const struct outgoing *outgoing);

/* Delivers one reply, or waits until that time for one, or for another thread to deliver one. Returns false
 * if nothing came. */
bool requests_pump(attnd_client *client, uint64_t until_ns);

/* Whether an op on this queue has not ended, or has appended with a result that the program has not seen. */
bool requests_are_ahead(attnd_client *client, const struct queue *queue);

/* The oldest submitted request that is done and not collected, or NULL. */
attnd_request *requests_first_finished(attnd_client *client);

/* Called before the lock is dropped. */
void requests_update_poller(attnd_client *client);

/* Ends all pending requests, because the connection has. */
void requests_interrupt(attnd_client *client);

/* Why the last connection ended. */
attnd_status requests_explain_interruption(const attnd_client *client, attnd_error *error);

void requests_destroy(attnd_client *client);
