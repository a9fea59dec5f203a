#include "daemon/server/peer.h"

#include "daemon/engine/buffer.h"
#include "daemon/log.h"
#include "daemon/server/call.h"
#include "proto/op/error.h"
#include "proto/wire/message.h"

/* The id of a reply that answers no request in particular. */
#define NO_REQUEST 0

/* Short, so that a connection past the quota is still refused promptly. A reader that misses it tries again.
 */
#define HELLO_TIMEOUT_MS 20

static void send_failure(struct server *server, os_socket fd, uint32_t id, const attnd_error *error)
{
    struct wire_writer writer;

    wire_writer_init(&writer, server->outgoing, sizeof server->outgoing);
    message_put_failure(&writer, id, error);
    packet_send(fd, writer.data, writer.length, OS_NO_HANDLE);
}

static void hang_up(struct user *user, os_socket fd)
{
    socket_hang_up(fd);
    closer_close(user->socket_closer, socket_release(fd));
}

static void peer_drop(struct peer *peer, const attnd_error *error)
{
    log_line(LOG_WARNING, "dropping pid %d of user %u: %s", peer->label.pid, peer->label.uid, error->message);
    send_failure(peer->server, peer->fd, NO_REQUEST, error);
    peer_close(peer);
}

static void peer_discard_fds(struct peer *peer, const struct packet_handles *fds)
{
    for (unsigned i = 0; i < fds->count; i++)
        if (fds->list[i] != OS_NO_HANDLE)
            closer_close(peer->user->closer, fds->list[i]);
}

static attnd_status peer_serve_packet(struct peer *peer, size_t length, struct packet_handles *fds,
                                      attnd_error *error)
{
    struct call *call = call_new(peer);
    if (!call)
        return error_no_memory(error);
    peer->server->sender = peer;
    call_start(call, length, fds);
    return ATTND_OK;
}

/* Once received, descriptors have to be closed. So a user whose earlier ones will not close gets no more in.
 */
static attnd_status peer_check_fd_quota(const struct peer *peer, attnd_error *error)
{
    const struct account *account = peer->user->account;

    if (counter_get(&account->used[RESOURCE_FDS]) == 0 ||
        account_has_capacity(account, RESOURCE_FDS, 1, error) == ATTND_OK ||
        !packet_next_has_handles(peer->fd))
        return ATTND_OK;
    return error->status;
}

/* One packet a turn, so that a busy peer cannot hold the loop. */
static void peer_read(struct peer *peer)
{
    struct server *server = peer->server;
    attnd_error error = ATTND_ERROR_INIT;
    struct packet_handles fds;
    size_t length;

    if (peer_check_fd_quota(peer, &error) != ATTND_OK) {
        peer_drop(peer, &error);
        return;
    }
    switch (packet_receive(peer->fd, server->incoming, sizeof server->incoming, &length, &fds)) {
    case PACKET_DONE:
        if (peer_serve_packet(peer, length, &fds, &error) != ATTND_OK)
            peer_drop(peer, &error);
        break;
    case PACKET_WOULD_BLOCK:
        break;
    case PACKET_CLOSED:
    case PACKET_FAILED:
        peer_close(peer);
        break;
    }
    peer_discard_fds(peer, &fds);
}

static void peer_send_replies(struct peer *peer)
{
    list_for_each_safe (struct call, call, &peer->replies, link) {
        struct wire_writer writer;

        wire_writer_init(&writer, peer->server->outgoing, sizeof peer->server->outgoing);
        call_put_reply(call, &writer);

        enum packet_result result =
            packet_send(peer->fd, writer.data, writer.length, call_reply_handle(call));
        if (result == PACKET_WOULD_BLOCK)
            return;
        if (result != PACKET_DONE) {
            peer_close(peer);
            return;
        }
        call_free(call);
    }
}

static void on_peer_event(struct watch *watch, int events)
{
    struct peer *peer = CONTAINER_OF(watch, struct peer, watch);

    if (events & UV_DISCONNECT)
        peer_close(peer);
    else if (events & UV_WRITABLE)
        peer_send_replies(peer);
    else
        peer_read(peer);
    peer_update(peer);
}

static void peer_free(struct peer *peer)
{
    struct server *server = peer->server;

    list_remove(&peer->link);
    charge_repay(&peer->connection);
    free(peer->handles.list);
    free(peer);
    server_update(server);
}

static void peer_release(struct peer *peer);

/* Once a daemon that is stopping has no work left, no page can be given to another client. */
static void release_lingering_peers(struct server *server)
{
    list_for_each (struct peer, peer, &server->peers, link)
        if (!peer->is_closed || !list_is_empty(&peer->calls))
            return;
    list_for_each (struct peer, peer, &server->peers, link)
        if (peer->is_lingering)
            peer_release(peer);
}

void peer_update(struct peer *peer)
{
    bool has_replies = !list_is_empty(&peer->replies), is_stopping = peer->server->is_stopping;

    if (is_stopping && !has_replies && list_is_empty(&peer->calls))
        peer_close(peer);
    if (peer->is_closed) {
        if (is_stopping)
            release_lingering_peers(peer->server);
        if (peer->open_watchers == 0 && list_is_empty(&peer->calls))
            peer_free(peer);
        return;
    }

    /* A peer that does not read its replies is not read from either. */
    int events = UV_DISCONNECT | (has_replies ? UV_WRITABLE : is_stopping || peer->awaited ? 0 : UV_READABLE);
    if (events != peer->events)
        watch_set(&peer->watch, events);
    peer->events = events;
}

void peer_reply(struct peer *peer, struct call *call)
{
    if (peer->awaited == call)
        peer->awaited = NULL;
    if (peer->is_closed || call->is_notification) {
        call_free(call);
    } else {
        bool is_first = list_is_empty(&peer->replies);

        list_remove(&call->link);
        list_append(&peer->replies, &call->link);
        if (is_first)
            peer_send_replies(peer);
    }
    peer_update(peer);
}

void peer_fail_calls(struct peer *peer, const attnd_error *error)
{
    if (peer->is_closed)
        return;
    list_for_each (struct call, call, &peer->calls, link)
        if (!call->is_notification)
            send_failure(peer->server, peer->fd, call->id, error);
    socket_hang_up(peer->fd);
}

void peer_abandon_calls(struct peer *peer)
{
    list_for_each (struct call, call, &peer->calls, link) {
        call->is_notification = true;
        call_cancel(call);
    }
    list_for_each_safe (struct call, call, &peer->replies, link)
        call_free(call);
    peer_update(peer);
}

struct object *peer_drop_handle(struct peer *peer, struct handle *handle)
{
    if (handle->kind == HANDLE_QUEUE)
        usage_add_ended(&peer->past_usage, &CONTAINER_OF(handle->object, struct queue, object)->usage);
    user_withdraw(handle);
    return handles_remove(&peer->handles, handle);
}

static void on_watcher_closed(uv_handle_t *watcher)
{
    struct peer *peer = watcher->data;

    peer->open_watchers--;
    peer_update(peer);
}

/* One that was never opened has no data. */
static bool is_open(const void *watcher)
{
    return ((const uv_handle_t *)watcher)->data != NULL;
}

static void peer_own_watcher(struct peer *peer, void *watcher)
{
    ((uv_handle_t *)watcher)->data = peer;
    peer->open_watchers++;
}

bool peer_is_watched(const struct peer *peer)
{
    return is_open(&peer->process_watch);
}

static void peer_release(struct peer *peer)
{
    peer->is_lingering = false;
    if (peer_is_watched(peer))
        watch_close(&peer->process_watch, on_watcher_closed);
    os_close(&peer->process);
    while (peer->handles.count > 0)
        object_unref(peer_drop_handle(peer, &peer->handles.list[peer->handles.count - 1]));
}

static bool peer_has_slabs(const struct peer *peer)
{
    for (size_t i = 0; i < peer->handles.count; i++)
        if (peer->handles.list[i].kind == HANDLE_SLAB)
            return true;
    return false;
}

static void peer_linger(struct peer *peer)
{
    peer->is_lingering = true;
    for (size_t i = peer->handles.count; i-- > 0;) {
        struct handle *handle = &peer->handles.list[i];

        if (handle->kind == HANDLE_SEQUENCE || handle->kind == HANDLE_SLAB)
            user_withdraw(handle);
        else
            object_unref(peer_drop_handle(peer, handle));
    }
}

void peer_close(struct peer *peer)
{
    if (peer->is_closed)
        return;
    peer->is_closed = true;
    watch_close(&peer->watch, on_watcher_closed);
    if (is_open(&peer->hello_timer))
        uv_close((uv_handle_t *)&peer->hello_timer, on_watcher_closed);
    hang_up(peer->user, peer->fd);

    list_for_each (struct call, call, &peer->calls, link)
        call_cancel(call);
    list_for_each_safe (struct call, call, &peer->replies, link)
        call_free(call);
    if (peer_has_slabs(peer))
        peer_linger(peer);
    else
        peer_release(peer);
    peer->first_queue = NULL;
}

attnd_status peer_resolve(struct resolver *resolver, const char *field, enum handle_kind kind, uint64_t id,
                          void **object, attnd_error *error)
{
    struct peer *peer = CONTAINER_OF(resolver, struct server, resolver)->sender;
    struct object *found;

    TRY(handles_get(&peer->handles, field, kind, id, &found, error));
    if (kind == HANDLE_BUFFER)
        *object = &CONTAINER_OF(found, struct buffer, object)->wire;
    else if (kind == HANDLE_QUEUE)
        *object = &CONTAINER_OF(found, struct queue, object)->wire;
    else
        *object = &CONTAINER_OF(found, struct sequence, object)->wire;
    return ATTND_OK;
}

static void log_refusal(os_pid pid, os_user uid, const attnd_error *error)
{
    log_line(LOG_WARNING, "refusing pid %d of user %u: %s", pid, uid, error->message);
}

attnd_status peer_leave_reserve(struct peer *peer, attnd_error *error)
{
    struct charge connection = {0};

    if (peer->connection.account == peer->user->account)
        return ATTND_OK;
    if (charge_add(&connection, peer->user->account, RESOURCE_CONNECTIONS, 1, error) != ATTND_OK) {
        log_refusal(peer->label.pid, peer->label.uid, error);
        return error->status;
    }
    charge_repay(&peer->connection);
    peer->connection = connection;
    return ATTND_OK;
}

static void on_hello_timeout(uv_timer_t *timer)
{
    struct peer *peer = timer->data;
    attnd_error error = ATTND_ERROR_INIT;

    /* The hello may be waiting, if it was the daemon that was late. */
    if (!peer->first_queue)
        peer_read(peer);
    if (!peer->is_closed && !peer->reports_only && peer_leave_reserve(peer, &error) != ATTND_OK) {
        send_failure(peer->server, peer->fd, NO_REQUEST, &error);
        peer_close(peer);
    }
}

static void on_process_ended(struct watch *watch, int events)
{
    struct peer *peer = watch->handle.data;

    (void)events;
    peer_close(peer);
    if (peer->is_lingering)
        peer_release(peer);
}

/* If the process cannot be watched, only the socket shows its end. */
static void peer_watch_process(struct peer *peer, const struct accepted *accepted)
{
    peer->process = listener_watch_process(accepted);
    if (peer->process == OS_NO_HANDLE ||
        watch_open_handle(&peer->process_watch, &peer->server->loop, peer->process, on_process_ended) != 0)
        return;
    peer_own_watcher(peer, &peer->process_watch);
    watch_set(&peer->process_watch, UV_READABLE);
}

static attnd_status peer_start(struct peer *peer, const struct accepted *accepted, attnd_error *error)
{
    const bool is_past_quota =
        charge_add(&peer->connection, peer->user->account, RESOURCE_CONNECTIONS, 1, error) != ATTND_OK;

    if (is_past_quota)
        TRY(charge_add(&peer->connection, &peer->user->report_reserve, RESOURCE_CONNECTIONS, 1, NULL));

    int failure = watch_open_socket(&peer->watch, &peer->server->loop, peer->fd, on_peer_event);
    if (failure) {
        charge_repay(&peer->connection);
        return error_set(error, ATTND_SYSTEM, "cannot watch a connection: %s", uv_strerror(failure));
    }
    peer_own_watcher(peer, &peer->watch);
    peer_watch_process(peer, accepted);
    if (is_past_quota && uv_timer_init(&peer->server->loop, &peer->hello_timer) == 0) {
        peer_own_watcher(peer, &peer->hello_timer);
        uv_timer_start(&peer->hello_timer, on_hello_timeout, HELLO_TIMEOUT_MS, 0);
    }
    list_init(&peer->calls);
    list_init(&peer->replies);
    list_append(&peer->server->peers, &peer->link);
    peer_update(peer);
    return ATTND_OK;
}

void peer_admit(struct server *server, struct user *user, const struct accepted *accepted)
{
    struct peer *peer = malloc(sizeof *peer);
    attnd_error error = ATTND_ERROR_INIT;

    if (peer)
        *peer = (struct peer){
            .server = server,
            .user = user,
            .label = {.id = ++server->last_peer_id, .pid = accepted->pid, .uid = accepted->uid},
            .fd = accepted->fd,
        };
    if ((peer ? peer_start(peer, accepted, &error) : error_no_memory(&error)) == ATTND_OK)
        return;
    log_refusal(accepted->pid, accepted->uid, &error);
    send_failure(server, accepted->fd, NO_REQUEST, &error);
    hang_up(user, accepted->fd);
    free(peer);
}
