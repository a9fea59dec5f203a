/* A peer is one connection. It belongs to the main thread, and is freed once its socket is closed, its
 * last call has come back, and its process no longer has the daemon's memory mapped. */
#pragma once

#include "daemon/engine/queue.h"
#include "daemon/server/handles.h"
#include "daemon/server/server.h"
#include "daemon/server/user.h"

struct call;

struct peer {
    struct list link;
    struct server *server;
    struct user *user;
    struct client_label label;
    char name[LIMIT_NAME_BYTES + 1];
    struct charge connection;
    bool reports_only;
    uv_timer_t hello_timer; /* if it came past the quota: how long it has to say that it is for reports */

    os_socket fd;
    struct watch watch;
    int events;        /* that the watch waits for */
    os_handle process; /* whose end closes the connection, though a forked child may hold the socket */
    struct watch process_watch;
    unsigned open_watchers; /* libuv's handles, which it closes on a later turn of the loop */
    bool is_closed;
    bool is_lingering; /* it is closed, but its process may still be using the slabs that it opened */

    struct queue *first_queue; /* NULL until `hello` */
    struct handles handles;
    struct usage past_usage; /* of the queues that it has freed */
    struct list calls;       /* in the engine */
    struct call *awaited;    /* one of them that no quota counts: nothing is read until it is back */
    struct list replies;     /* calls whose replies the socket has no room for */
};

/* Makes a peer of a new connection, or tells the client why not and closes it. */
void peer_admit(struct server *server, struct user *user, const struct accepted *accepted);

/* The account that pays for its objects. */
static inline struct account *peer_account(const struct peer *peer)
{
    return peer->reports_only ? &peer->user->report_reserve : peer->user->account;
}

/* A connection past its user's quota is admitted on the reserve for reports. For any other use, this moves it
 * to the user's account, or says why not. */
attnd_status peer_leave_reserve(struct peer *peer, attnd_error *error);

/* Whether the end of its process will be noticed. */
bool peer_is_watched(const struct peer *peer);

/* Cancels its calls and drops its handles. If it has slabs open, those and its sequences are kept until its
 * process has ended, and with it the kernels that read and write their pages. The peer itself is freed on a
 * later turn of the loop. */
void peer_close(struct peer *peer);

/* Acts on a change in its calls, its replies or the server's state. It may free the peer, if that is closed.
 */
void peer_update(struct peer *peer);

/* Sends the reply to a call that has ended, now or when there is room, and frees the call. */
void peer_reply(struct peer *peer, struct call *call);

/* Answers everything that is in flight with this error and hangs up, for a daemon that is about to exit. */
void peer_fail_calls(struct peer *peer, const attnd_error *error);

/* For a server that is stopping: cancels what is in flight, and hangs up once it has ended, unanswered. A
 * client that retries with the next daemon can then be sure that this one no longer writes its memory. */
void peer_abandon_calls(struct peer *peer);

/* Takes a handle away, and passes its reference to the caller. */
struct object *peer_drop_handle(struct peer *peer, struct handle *handle);

/* The server's resolver: it looks in the handles of the peer whose packet is being read. */
attnd_status peer_resolve(struct resolver *resolver, const char *field, enum handle_kind kind, uint64_t id,
                          void **object, attnd_error *error);
