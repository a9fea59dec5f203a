#include "daemon/server/verbs.h"

#include <inttypes.h>

#include "daemon/engine/buffer.h"
#include "daemon/engine/prepared.h"
#include "daemon/server/report.h"
#include "proto/op/error.h"

static attnd_status verb_queue_new(struct call *call, attnd_error *error)
{
    struct peer *peer = call->peer;
    bool is_interactive = call->arguments.priority == PRIORITY_INTERACTIVE;
    struct worker *worker;
    struct queue *queue;

    if (is_interactive && !peer->user->may_be_interactive)
        return error_set(error, ATTND_DENIED,
                         "priority: this user may not use interactive; attnd's --user-interactive allows it");
    TRY(engine_find_device(peer->server->engine, "device", call->arguments.device, &worker, error));
    TRY(queue_new(&peer->server->engine->objects, worker, peer_account(peer), is_interactive, &peer->label,
                  &queue, error));
    call_set_made(call, HANDLE_QUEUE, &queue->object);
    call->results.device = worker->device->index;
    return ATTND_OK;
}

/* A newer client speaks this version once it is told that it is the daemon's newest. */
static attnd_status verb_hello(struct call *call, attnd_error *error)
{
    struct peer *peer = call->peer;

    if (peer->first_queue)
        return error_set(error, ATTND_PROTOCOL, "verb: hello comes only once");
    if (call->arguments.version == 0)
        return error_set(error, ATTND_UNSUPPORTED, "version: the first is 1");
    peer->reports_only = call->arguments.reports_only;
    if (!peer->reports_only)
        TRY(peer_leave_reserve(peer, error));
    memcpy(peer->name, call->arguments.name, sizeof peer->name);
    memcpy(peer->label.name, peer->name, sizeof peer->label.name - 1);
    return verb_queue_new(call, error);
}

static attnd_status run_nothing(struct task *task)
{
    (void)task;
    return ATTND_OK;
}

static attnd_status verb_sync(struct call *call, attnd_error *error)
{
    struct queue *queue;

    TRY(call_get_queue(call, &queue, error));
    return call_post(call, queue->worker, queue, run_nothing);
}

/* The client sees nothing of these calls, but its connection stays until they have ended. */
void verb_sync_lanes(struct peer *peer)
{
    for (size_t i = 0; i < peer->handles.count; i++) {
        const struct handle *handle = &peer->handles.list[i];
        struct call *call = handle->kind == HANDLE_PREPARED ? call_new(peer) : NULL;

        if (call) {
            struct queue *queue = CONTAINER_OF(handle->object, struct prepared, object)->task->queue;

            call->verb = VERB_SYNC;
            call->is_notification = true;
            call_hold(call, &queue->object);
            call_post(call, queue->worker, queue, run_nothing);
        }
    }
}

/* A request that has ended already is no error: its reply and the cancellation have crossed. */
static attnd_status verb_cancel(struct call *call, attnd_error *error)
{
    (void)error;
    list_for_each (struct call, other, &call->peer->calls, link)
        if (other->id == call->arguments.request && !other->is_notification)
            call_cancel(other);
    return ATTND_OK;
}

static attnd_status verb_free(struct call *call, attnd_error *error)
{
    struct peer *peer = call->peer;
    struct handle *handle = handles_find(&peer->handles, call->arguments.handle);

    if (!handle || handle->object == &peer->first_queue->object)
        return error_set(error, ATTND_NOT_FOUND, "handle: this connection has no %" PRIu64,
                         call->arguments.handle);
    object_drop(peer_drop_handle(peer, handle), &call->task);
    return ATTND_PENDING;
}

static attnd_status verb_inspect(struct call *call, attnd_error *error)
{
    struct wire_writer writer;
    struct object *object;

    TRY(call_get(call, "buffer", HANDLE_BUFFER, call->arguments.buffer, &object, error));

    const attnd_buffer *buffer = &CONTAINER_OF(object, struct buffer, object)->wire;
    if (buffer->kind != BUFFER_HOST)
        return error_set(error, ATTND_INVALID, "buffer: a report needs a host buffer");
    wire_writer_init(&writer, buffer->data, buffer->bytes);
    if (call->arguments.report == REPORT_STATUS)
        report_status(&writer, call->peer);
    else
        TRY(report_trace(&writer, call->peer, error));
    call->results.bytes = writer.length;
    return ATTND_OK;
}

attnd_status verb_serve(struct call *call, const msgpack_object *map, attnd_error *error)
{
    static const struct {
        verb_function *start;
        bool is_unmetered; /* it must work for a user who is at a quota */
    } verbs[VERB_COUNT] = {
        [VERB_HELLO] = {.start = verb_hello, .is_unmetered = true},
        [VERB_CANCEL] = {.start = verb_cancel, .is_unmetered = true},
        [VERB_INSPECT] = {.start = verb_inspect, .is_unmetered = true},
        [VERB_FREE] = {.start = verb_free, .is_unmetered = true},
        [VERB_BUFFER_SHARE] = {.start = verb_buffer_share, .is_unmetered = true},
        [VERB_WAKE] = {.start = verb_wake, .is_unmetered = true},
        [VERB_CHECK] = {.start = verb_check},
        [VERB_PREPARE] = {.start = verb_prepare},
        [VERB_SYNC] = {.start = verb_sync},
        [VERB_QUEUE_NEW] = {.start = verb_queue_new},
        [VERB_BUFFER_NEW] = {.start = verb_buffer_new},
        [VERB_BUFFER_IMPORT] = {.start = verb_buffer_import},
        [VERB_SEQUENCE_NEW] = {.start = verb_sequence_new},
        [VERB_SEQUENCE_FORK] = {.start = verb_sequence_fork},
        [VERB_SEQUENCE_PUBLISH] = {.start = verb_sequence_publish},
        [VERB_SEQUENCE_OPEN] = {.start = verb_sequence_open},
        [VERB_SEQUENCE_TRUNCATE] = {.start = verb_sequence_truncate},
        [VERB_SEQUENCE_LENGTH] = {.start = verb_sequence_length},
        [VERB_SEQUENCE_MATCH] = {.start = verb_sequence_match},
        [VERB_SEQUENCE_RESERVE] = {.start = verb_sequence_reserve},
        [VERB_SEQUENCE_SEAL] = {.start = verb_sequence_seal},
        [VERB_SEQUENCE_READ] = {.start = verb_sequence_transfer},
        [VERB_SEQUENCE_WRITE] = {.start = verb_sequence_transfer},
        [VERB_SLAB_OPEN] = {.start = verb_slab_open},
        [VERB_CACHE_DROP] = {.start = verb_cache_drop},
    };

    if (call->peer->reports_only && !verbs[call->verb].is_unmetered)
        return error_set(error, ATTND_DENIED, "verb: %s needs a connection that is not reports_only",
                         verb_names[call->verb]);
    if (!verbs[call->verb].start)
        return verb_op(call, map, error);
    TRY(codec_get_arguments(map, call->verb, &call->arguments, error));
    if (!verbs[call->verb].is_unmetered)
        TRY(charge_add(&call->request, call->peer->user->account, RESOURCE_REQUESTS, 1, error));

    attnd_status status = verbs[call->verb].start(call, error);
    if (status == ATTND_QUOTA && call->peer->reports_only)
        return error_set(error, status,
                         "reports_only: such connections hold all that is reserved for them; close one");
    return status;
}
