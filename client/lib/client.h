/* The inside of an attnd_client. One lock guards all of it, and all that was made from it. No thread sleeps
 * with the lock: one at a time waits on the socket and delivers replies for all, and the rest wait for it.
 *
 * Each module calls only those before it: client, request, connection, proxy, then the kinds of object, run,
 * and attnd.c. */
#pragma once

#include "base/list.h"
#include "client/attnd.h"
#include "os/poller.h"
#include "os/process.h"
#include "os/thread.h"
#include "proto/wire/codec.h"

/* The client's side of something that a daemon holds for it: a queue, buffer, sequence, slab or prepared op.
 */
struct proxy {
    void *object; /* that embeds it, from malloc(). It starts with the struct whose address is the public
                     handle. */
    uint64_t *id; /* in the object */

    /* These may be NULL. */
    attnd_status (*restore)(struct proxy *proxy, attnd_error *error); /* tells a new daemon of it */
    void (*release)(void *object); /* frees what it holds in this process */

    struct list link;
    attnd_client *client;
    uint64_t generation; /* of the connection in which the id is good */
};

struct queue {
    attnd_queue wire;
    struct proxy proxy;
    attnd_priority priority;
    attnd_device device;
};

struct buffer {
    attnd_buffer wire;
    struct proxy proxy;
    os_handle shm; /* a host buffer's, kept to share it with the next daemon */
};

struct sequence {
    attnd_sequence wire;
    struct proxy proxy;
    const struct queue *queue; /* only to compare: it may have been freed */
    attnd_page_layout layout;
};

static inline struct queue *queue_of(const attnd_queue *wire)
{
    return (struct queue *)wire;
}

static inline struct buffer *buffer_of(const attnd_buffer *wire)
{
    return (struct buffer *)wire;
}

static inline struct sequence *sequence_of(const attnd_sequence *wire)
{
    return (struct sequence *)wire;
}

/* NULL for the first queue. */
static inline const struct proxy *queue_proxy(const attnd_queue *queue)
{
    return queue ? &queue_of(queue)->proxy : NULL;
}

static inline const struct proxy *buffer_proxy(const attnd_buffer *buffer)
{
    return buffer ? &buffer_of(buffer)->proxy : NULL;
}

struct attnd_request {
    struct list link; /* in the client's pending, then in its finished until it is collected */
    attnd_client *client;
    uint32_t id;
    enum verb verb;
    bool is_submitted; /* by attnd_submit(): it is on the heap, and the program collects it */
    bool is_abandoned; /* it is on the heap, and nobody collects it */
    bool is_done;
    struct results results;
    attnd_error error;

    /* To keep later requests in order with it. Only to compare: they may have been freed. */
    const struct queue *queue;
    attnd_sequence *const *appended;
    uint32_t appended_count;
};

struct attnd_client {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    os_pid pid;
    struct list link; /* in fork.c's list */

    bool (*keep_waiting)(void *context, uint64_t waited_ns);
    void *context;

    struct socket_address address;
    struct arguments hello;
    os_socket socket;    /* none between daemons */
    uint64_t generation; /* counts the connections that have ended */
    bool is_connecting;  /* other threads keep out until the new daemon knows what the old one did */
    pthread_t connector; /* the thread that is connecting */
    bool is_reading;
    attnd_error close_reason; /* why the daemon hung up, if it said */

    char *hello_reply; /* the whole packet */
    size_t hello_reply_bytes;
    struct queue first_queue;

    uint32_t last_request_id;
    struct list pending, finished; /* requests */
    unsigned abandoned_count;      /* among the pending */
    struct list proxies;
    struct buffer *spare; /* from the last copying call, for the next */

    /* What event loops poll, once it is asked for. The socket alone would not do: it changes with the daemon,
     * and another thread may have read the reply already. So this is signalled while a finished request
     * waits. */
    struct poller poller;

    struct wire_parser parser;
    char incoming[LIMIT_PACKET_BYTES], outgoing[LIMIT_PACKET_BYTES];
};

/* Takes the lock. It fails, without the lock, in a forked child. */
attnd_status client_lock(attnd_client *client, attnd_error *error);

/* Likewise, but it also waits until no other thread is connecting, which the program may give up. */
attnd_status client_enter(attnd_client *client, attnd_error *error);

/* Drops the lock, and returns `status`. */
attnd_status client_leave(attnd_client *client, attnd_status status);

/* The rest need the lock. */

/* One wait for the daemon. The waiter sleeps until `ask_ns` at most, and then calls wait_continue(). */
struct wait {
    uint64_t start_ns, ask_ns;
};

struct wait wait_begin(const attnd_client *client);

/* If it is time, drops the lock and asks the program whether to keep waiting. */
attnd_status wait_continue(attnd_client *client, struct wait *wait, attnd_error *error);

attnd_status client_await_connection(attnd_client *client, attnd_error *error);

/* Drops the lock until another thread has delivered a reply or connected, or until that time, or earlier. */
void client_wait_for_change(attnd_client *client, uint64_t until_ns);

/* The oldest submitted request that is done and not collected, or NULL. */
attnd_request *client_first_finished(attnd_client *client);

/* This ends the connection even if a forked child still has the socket. */
void client_close_socket(attnd_client *client);

attnd_status client_get_device(attnd_client *client, uint32_t index, attnd_device *device,
                               attnd_error *error);
