#include "daemon/server/server.h"

#include "daemon/log.h"
#include "daemon/server/peer.h"
#include "daemon/server/verbs.h"
#include "os/clock.h"
#include "os/gpu.h"
#include "proto/op/error.h"

#define ACCEPT_PAUSE_MS 100

/* Users are remembered for their counters. Past this many, a new one takes an idle one's place. */
#define USERS_REMEMBERED 256

/* After the stop timeout, cancelled work gets this long to leave its device. */
#define CANCEL_GRACE_MS 5000

static struct server *server_of(const void *handle)
{
    return ((const uv_handle_t *)handle)->loop->data;
}

static _Noreturn void server_crash(struct server *server, const attnd_error *error)
{
    log_line(LOG_ERR, "%s; exiting, to be restarted", error->message);
    listener_shut(server->listener);
    list_for_each (struct peer, peer, &server->peers, link)
        peer_fail_calls(peer, error);
    _Exit(EXIT_FAILURE);
}

static void server_check_health(struct server *server)
{
    attnd_error error = ATTND_ERROR_INIT;

    if (engine_check_health(server->engine, &error) != ATTND_OK)
        server_crash(server, &error);
    if (server->engine->disk && disk_take_failure(server->engine->disk, &error))
        log_line(LOG_WARNING, "%s", error.message);
}

static bool server_is_idle(const struct server *server)
{
    return list_is_empty(&server->peers) && server->engine->objects.count == 0;
}

static void on_idle_timeout(uv_timer_t *timer);

void server_update(struct server *server)
{
    if (!server_is_idle(server))
        uv_timer_stop(&server->idle_timer);
    else if (server->listener->fd == OS_NO_HANDLE)
        uv_stop(&server->loop);
    else if (server->idle_timeout_ns && !uv_is_active((uv_handle_t *)&server->idle_timer))
        uv_timer_start(&server->idle_timer, on_idle_timeout, server->idle_timeout_ns / NS_PER_MS, 0);
}

static void on_tasks_finished(uv_async_t *async)
{
    struct server *server = server_of(async);

    server_check_health(server);
    engine_collect(server->engine);
    server_update(server);
}

static void notify_server(void *context)
{
    uv_async_send(&((struct server *)context)->tasks_finished);
}

/* A worker that is stuck inside a driver cannot say so. With no clients there is nothing to watch for. */
static void on_health_check(uv_timer_t *timer)
{
    struct server *server = server_of(timer);

    server_check_health(server);
    if (server_is_idle(server))
        uv_timer_stop(timer);
}

static struct user *server_user(struct server *server, os_user uid)
{
    size_t count = 0;

    list_for_each (struct user, user, &server->users, link) {
        if (user->account->uid == uid)
            return user;
        count++;
    }
    list_for_each (struct user, user, &server->users, link) {
        if (count >= USERS_REMEMBERED && user_is_idle(user)) {
            user_reassign(user, uid, server->policy);
            return user;
        }
    }

    struct user *user = user_new(server->engine, &server->report_reserve, uid, server->policy);
    if (user)
        list_append(&server->users, &user->link);
    return user;
}

static void on_accept_pause_over(uv_timer_t *timer)
{
    watch_set(&server_of(timer)->accepting, UV_READABLE);
}

static void server_admit(struct server *server, struct accepted *accepted)
{
    uint64_t interval_ms = MAX(server->engine->hang_ns / 4 / NS_PER_MS, 1);
    struct user *user = server_user(server, accepted->uid);

    if (user)
        peer_admit(server, user, accepted);
    else
        socket_close(&accepted->fd);
    if (!uv_is_active((uv_handle_t *)&server->health_check))
        uv_timer_start(&server->health_check, on_health_check, interval_ms, interval_ms);
}

static void on_connection(struct watch *watch, int events)
{
    struct server *server = server_of(watch);
    attnd_error error = ATTND_ERROR_INIT;
    struct accepted accepted;

    (void)events;
    if (listener_accept(server->listener, &accepted, &error) != ATTND_OK) {
        log_line(LOG_WARNING, "%s", error.message);
        watch_set(watch, 0);
        uv_timer_start(&server->accept_pause, on_accept_pause_over, ACCEPT_PAUSE_MS, 0);
    } else if (accepted.fd != OS_NO_SOCKET) {
        server_admit(server, &accepted);
        server_update(server);
    }
}

/* Those who wait in our own socket are admitted, since closing it on them could block. Those who wait in a
 * service manager's are left for the next daemon. */
static void server_stop_listening(struct server *server)
{
    struct accepted accepted;

    if (server->listener->fd == OS_NO_HANDLE)
        return;
    uv_timer_stop(&server->accept_pause);
    watch_close(&server->accepting, NULL);
    if (listener_shut(server->listener))
        while (listener_accept(server->listener, &accepted, NULL) == ATTND_OK && accepted.fd != OS_NO_SOCKET)
            server_admit(server, &accepted);
    listener_close(server->listener);
}

/* A client that connected before the socket was closed is served for as long as it stays, beside any later
 * daemon. */
static void on_idle_timeout(uv_timer_t *timer)
{
    struct server *server = server_of(timer);

    server_stop_listening(server);
    log_line(LOG_INFO, "no client has come within --idle-exit; stopping");
    server_update(server);
}

static void on_cancel_grace_over(uv_timer_t *timer)
{
    attnd_error error = ATTND_ERROR_INIT;

    error_set(&error, ATTND_DEVICE, "a device does not let go of cancelled work");
    server_crash(server_of(timer), &error);
}

static void on_stop_timeout(uv_timer_t *timer)
{
    log_line(LOG_WARNING, "work is still running at the end of --stop-timeout; cancelling it");
    list_for_each (struct peer, peer, &server_of(timer)->peers, link)
        peer_abandon_calls(peer);
    uv_timer_start(timer, on_cancel_grace_over, CANCEL_GRACE_MS, 0);
}

void server_stop(struct server *server)
{
    if (server->is_stopping)
        return;
    server->is_stopping = true;
    server_stop_listening(server);
    uv_timer_start(&server->stop_timer, on_stop_timeout, server->stop_timeout_ns / NS_PER_MS, 0);
    list_for_each (struct peer, peer, &server->peers, link) {
        verb_sync_lanes(peer);
        peer_update(peer);
    }
    server_update(server);
}

void server_apply_policy(struct server *server)
{
    struct engine *engine = server->engine;
    const uint64_t *totals = server->policy->total.values, *cache = server->policy->cache.values;

    counter_set(&engine->cache_limits.device_bytes, cache[CACHE_DEVICE_BYTES]);
    counter_set(&engine->cache_limits.host_bytes, cache[CACHE_HOST_BYTES]);
    counter_set(&engine->cache_limits.idle_ns, cache[CACHE_IDLE_NS]);
    if (engine->disk)
        disk_set_limit(engine->disk, cache[CACHE_DISK_BYTES]);
    for (unsigned i = 0; i < engine->worker_count; i++)
        mailbox_post_all(&engine->workers[i]->inbox, NULL); /* it may have prefixes to evict now */
    for (unsigned resource = 0; resource < RESOURCE_DEVICE_BYTES; resource++)
        counter_set(&engine->total.limits[resource], totals[resource]);
    for (unsigned i = 0; i < engine->worker_count; i++)
        counter_set(&engine->total.limits[RESOURCE_DEVICE_BYTES + i],
                    MIN(totals[RESOURCE_DEVICE_BYTES], engine->workers[i]->device->info.memory_bytes));
    list_for_each (struct user, user, &server->users, link)
        user_apply_policy(user, server->policy);
}

static int server_start_handles(struct server *server)
{
    uv_loop_t *loop = &server->loop;
    int failure;

    if ((failure = uv_loop_init(loop)) || (failure = uv_timer_init(loop, &server->accept_pause)) ||
        (failure = uv_timer_init(loop, &server->health_check)) ||
        (failure = uv_timer_init(loop, &server->stop_timer)) ||
        (failure = uv_timer_init(loop, &server->idle_timer)) ||
        (failure = uv_async_init(loop, &server->tasks_finished, on_tasks_finished)) ||
        (failure = watch_open_handle(&server->accepting, loop, server->listener->fd, on_connection)))
        return failure;
    loop->data = server;
    watch_set(&server->accepting, UV_READABLE);
    return 0;
}

attnd_status server_init(struct server *server, attnd_error *error)
{
    list_init(&server->users);
    list_init(&server->peers);
    report_reserve_init(&server->report_reserve, NULL);
    server->started_ns = clock_ns();
    server->is_wddm = os_gpus_are_wddm("");
    server->resolver.find = peer_resolve;
    server->engine->finished.notify = notify_server;
    server->engine->finished.context = server;
    server_apply_policy(server);
    TRY(wire_parser_init(&server->parser, error));

    int failure = server_start_handles(server);
    if (failure)
        return error_set(error, ATTND_SYSTEM, "cannot start the event loop: %s", uv_strerror(failure));
    return ATTND_OK;
}

void server_run(struct server *server)
{
    server_update(server);
    uv_run(&server->loop, UV_RUN_DEFAULT);
}

static void close_handle(uv_handle_t *handle, void *context)
{
    (void)context;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

bool server_destroy(struct server *server)
{
    bool is_clean = true;

    engine_stop(server->engine);
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    wire_parser_destroy(&server->parser);
    list_for_each_safe (struct user, user, &server->users, link)
        is_clean &= user_free(user);
    return is_clean;
}
