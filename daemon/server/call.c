#include "daemon/server/call.h"

#include <errno.h>

#include "base/cleanup.h"
#include "daemon/engine/slab_lease.h"
#include "daemon/server/report.h"
#include "daemon/server/verbs.h"
#include "os/handle.h"
#include "proto/op/error.h"
#include "proto/wire/message.h"

static attnd_status call_apply_results(struct call *call, attnd_error *error)
{
    if (call->then)
        TRY(call->then(call, error));
    if (call->made) {
        TRY(handles_add(&call->peer->handles, call->made_kind, call->made, error));
        call->results.handle = call->made->id;
    }
    if (call->verb == VERB_HELLO)
        call->peer->first_queue = CONTAINER_OF(call->made, struct queue, object);
    return ATTND_OK;
}

/* Releases everything but the reply, which may have to wait for a client that does not read. */
static void call_end(struct call *call)
{
    if (!task_has_failed(&call->task) && !call->peer->is_closed)
        call_apply_results(call, &call->task.error);
    op_task_free(TAKE(call->op));
    prompt_destroy(&call->prompt);
    object_unref(TAKE(call->made));
    for (unsigned i = 0; i < CALL_MAX_HELD; i++)
        object_unref(TAKE(call->held[i]));
    if (call->fd != OS_NO_HANDLE)
        closer_close(call->peer->user->closer, os_take(&call->fd));
    charge_repay(&call->fd_charge);
    peer_reply(call->peer, call);
}

static void on_task_finished(struct task *task)
{
    call_end(call_of(task));
}

static void on_op_finished(struct task *task)
{
    struct call *call = task->context;

    if (task_has_failed(task))
        call->task.error = task->error;
    call->results.batch = call->op->record.batch;
    call->results.queued_ns = op_task_queued_ns(call->op);
    call->results.device_ns = op_task_device_ns(call->op);
    call_end(call);
}

struct call *call_new(struct peer *peer)
{
    struct call *call = calloc(1, sizeof *call);

    if (!call)
        return NULL;
    call->peer = peer;
    call->fd = OS_NO_HANDLE;
    call->task.finish = on_task_finished;
    list_append(&peer->calls, &call->link);
    return call;
}

void call_free(struct call *call)
{
    list_remove(&call->link);
    charge_repay(&call->request);
    free(call);
}

static attnd_status call_read(struct call *call, size_t length, const msgpack_object **map,
                              attnd_error *error)
{
    struct server *server = call->peer->server;
    struct request_message request;
    msgpack_object message;

    if (length > sizeof server->incoming)
        return error_set(error, ATTND_PROTOCOL, "packet: has %zu bytes, and the limit is %d", length,
                         LIMIT_PACKET_BYTES);
    TRY(wire_parse(&server->parser, server->incoming, length, &message, error));

    attnd_status status = message_get_request(&message, &request, error);
    call->id = request.id;
    call->is_notification = request.is_notification;
    call->verb = request.verb;
    *map = request.arguments;
    return status;
}

static attnd_status call_take_fd(struct call *call, struct packet_handles *fds, attnd_error *error)
{
    unsigned most = call->verb == VERB_BUFFER_SHARE || call->verb == VERB_BUFFER_IMPORT;

    if (fds->why_lost)
        return error_set(error, ATTND_SYSTEM, "fd: %s", fds->why_lost);
    if (fds->count > most)
        return error_set(error, ATTND_PROTOCOL, "fd: %s takes %s, but %u came with it",
                         verb_names[call->verb], most ? "one descriptor" : "no descriptor", fds->count);
    if (fds->count == 1) {
        call->fd = os_take(&fds->list[0]);
        charge_force(&call->fd_charge, call->peer->user->account, RESOURCE_FDS, 1);
    }
    return ATTND_OK;
}

static attnd_status call_serve(struct call *call, size_t length, struct packet_handles *fds,
                               attnd_error *error)
{
    const msgpack_object *map = NULL;

    TRY(call_read(call, length, &map, error));
    TRY(call_take_fd(call, fds, error));
    if (!call->peer->first_queue && call->verb != VERB_HELLO)
        return error_set(error, ATTND_PROTOCOL, "verb: the first must be hello");
    return verb_serve(call, map, error);
}

void call_start(struct call *call, size_t length, struct packet_handles *fds)
{
    if (call_serve(call, length, fds, &call->task.error) != ATTND_PENDING)
        call_end(call);
}

attnd_status call_post(struct call *call, struct worker *worker, struct queue *queue,
                       attnd_status (*run)(struct task *task))
{
    call->worker = worker;
    call->task.queue = queue;
    call->task.run = run;
    worker_post(worker, &call->task);
    return ATTND_PENDING;
}

static void on_worker_finished(struct task *task)
{
    struct call *call = call_of(task);
    const struct engine *engine = call->peer->server->engine;
    const unsigned next = call->worker->device->index + 1;

    if (next < engine->worker_count && !task_has_failed(task))
        call_post(call, engine->workers[next], NULL, task->run);
    else
        call_end(call);
}

attnd_status call_post_to_all(struct call *call, attnd_status (*run)(struct task *task))
{
    call->task.finish = on_worker_finished;
    return call_post(call, call->peer->server->engine->workers[0], NULL, run);
}

static void *call_thread_main(void *context)
{
    struct call *call = context;

    call->task.run(&call->task);
    mailbox_post(&call->peer->server->engine->finished, &call->task.link);
    return NULL;
}

static void on_thread_finished(struct task *task)
{
    pthread_join(call_of(task)->thread, NULL);
    call_end(call_of(task));
}

attnd_status call_spawn(struct call *call, attnd_status (*run)(struct task *task), attnd_error *error)
{
    call->task.run = run;
    call->task.finish = on_thread_finished;
    errno = pthread_create(&call->thread, NULL, call_thread_main, call);
    return errno ? error_from_errno(error, "cannot start a thread") : ATTND_PENDING;
}

attnd_status call_post_op(struct call *call)
{
    call->worker = call->op->queue->worker;
    call->op->task.finish = on_op_finished;
    call->op->task.context = call;
    worker_post(call->worker, &call->op->task);
    return ATTND_PENDING;
}

void call_cancel(struct call *call)
{
    if (call->worker)
        worker_cancel(call->worker, call->op ? &call->op->task : &call->task);
}

void call_hold(struct call *call, struct object *object)
{
    object_ref(object);
    call->held[call->held[0] != NULL] = object;
}

attnd_status call_get(struct call *call, const char *field, enum handle_kind kind, uint64_t id,
                      struct object **object, attnd_error *error)
{
    TRY(handles_get(&call->peer->handles, field, kind, id, object, error));
    call_hold(call, *object);
    return ATTND_OK;
}

attnd_status call_get_queue(struct call *call, struct queue **queue, attnd_error *error)
{
    uint64_t id = call->arguments.queue ? call->arguments.queue : call->peer->first_queue->object.id;
    struct object *object;

    TRY(call_get(call, "queue", HANDLE_QUEUE, id, &object, error));
    *queue = CONTAINER_OF(object, struct queue, object);
    return ATTND_OK;
}

void call_set_made(struct call *call, enum handle_kind kind, struct object *object)
{
    call->made = object;
    call->made_kind = kind;
}

void call_put_reply(const struct call *call, struct wire_writer *writer)
{
    if (task_has_failed(&call->task)) {
        message_put_failure(writer, call->id, &call->task.error);
        return;
    }
    message_put_success(writer, call->id);
    if (call->verb == VERB_HELLO)
        report_hello(writer, call->peer, &call->results);
    else
        codec_put(writer, &result_fields, call->verb, &call->results, 0);
}

/* A reply may have to wait, and the client may free the handle before it has seen it. */
os_handle call_reply_handle(const struct call *call)
{
    const struct handle *handle =
        call->verb == VERB_SLAB_OPEN ? handles_find(&call->peer->handles, call->results.handle) : NULL;

    return handle ? CONTAINER_OF(handle->object, struct slab_lease, object)->open.fd : OS_NO_HANDLE;
}
