/* The inside of an attnd_client. One lock guards all of it, and all that was made from it. No thread sleeps
 * with the lock: one at a time waits on the socket and delivers replies for all, and the rest wait for it. */
#pragma once

#include "base/list.h"
#include "client/attnd.h"
#include "os/poller.h"
#include "os/process.h"
#include "os/thread.h"
#include "proto/wire/codec.h"

/* The client's side of something that a daemon holds for it. */
struct proxy {
    struct list link;
    attnd_client *client;
    enum handle_kind kind;
    uint64_t *id;        /* in its wire struct */
    uint64_t generation; /* of the connection in which that id is good */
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
};

struct attnd_client {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    os_pid pid;

    struct socket_address address;
    struct arguments hello;
    os_socket socket;    /* none between daemons */
    uint64_t generation; /* counts the connections that have ended */
    bool is_connecting;  /* other threads keep out until the new daemon knows what the old one did */
    bool is_reading;
    attnd_error parting; /* why the daemon hung up, if it said */

    char *greeting; /* the reply to hello, whole */
    size_t greeting_bytes;
    struct queue first_queue;

    uint32_t last_request_id;
    struct list pending, finished; /* requests */
    struct list proxies;
    struct buffer *spare; /* from the last copying call, for the next */

    /* What event loops poll, once it is asked for. The socket alone would not do: it changes with the daemon,
     * and another thread may have read the reply already. So this is signalled while a finished request
     * waits. */
    struct poller poller;

    struct wire_parser parser;
    char incoming[LIMIT_PACKET_BYTES], outgoing[LIMIT_PACKET_BYTES];
};

/* Takes the lock, once no other thread is connecting. It fails, without the lock, in a forked child. */
attnd_status client_enter(attnd_client *client, attnd_error *error);

/* Drops the lock, and returns `status`. */
attnd_status client_leave(attnd_client *client, attnd_status status);

/* The rest need the lock. */

/* Connects if there is no connection, and tells a new daemon of the queues and the host buffers. */
attnd_status client_ensure_connected(attnd_client *client, attnd_error *error);

/* Ends the connection and every request on it. No other thread may be reading. */
void client_hang_up(attnd_client *client);

attnd_status client_get_device(attnd_client *client, uint32_t index, attnd_device *device,
                               attnd_error *error);
