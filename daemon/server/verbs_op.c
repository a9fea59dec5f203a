#include "daemon/server/verbs.h"

#include "daemon/engine/prepared.h"
#include "proto/op/error.h"

/* Leaves the op's task in the call even if the op is bad, as far as it could be read. */
static attnd_status call_make_op(struct call *call, enum verb verb, const msgpack_object *map,
                                 bool needs_memory, attnd_error *error)
{
    struct peer *peer = call->peer;
    struct op op;

    if (!verb_is_op(verb))
        return error_set(error, ATTND_INVALID, "verb: %s is not an op", verb_names[verb]);

    attnd_status status = codec_get_op(map, (attnd_kind)verb, &peer->server->resolver, &op, error);
    call->op = op_task_new(&op, op_choose_queue(&op, peer->first_queue));
    if (!call->op)
        return error_no_memory(error);
    if (status == ATTND_OK)
        return op_task_fill(call->op, &op, needs_memory, error);

    /* The decoder may have stopped short of it. */
    const msgpack_object *k_new = wire_find(map, "k_new");
    call->op->task.appends |= k_new && k_new->type != MSGPACK_OBJECT_NIL;
    return status;
}

attnd_status verb_op(struct call *call, const msgpack_object *map, attnd_error *error)
{
    attnd_status status = call_make_op(call, call->verb, map, true, error);

    if (status == ATTND_OK)
        status = charge_add(&call->request, call->peer->user->account, RESOURCE_REQUESTS, 1, error);
    if (status == ATTND_OK)
        return call_post_op(call);
    if (!call->op || call->op->task.use_count == 0 || !call->op->task.appends)
        return status;

    /* A refused append goes to its queue all the same, to fail what the client sends behind it. Its peer is
     * not read from until it is back, which bounds how many there are. */
    call->op->task.error = *error;
    call->peer->awaited = call;
    return call_post_op(call);
}

attnd_status verb_check(struct call *call, attnd_error *error)
{
    TRY(call_make_op(call, call->arguments.verb, call->arguments.op, false, error));
    op_task_make_check(call->op);
    return call_post_op(call);
}

attnd_status verb_prepare(struct call *call, attnd_error *error)
{
    struct prepared *prepared;
    struct object *lane;

    TRY(call_get(call, "buffer", HANDLE_BUFFER, call->arguments.buffer, &lane, error));
    TRY(call_make_op(call, call->arguments.verb, call->arguments.op, true, error));
    TRY(prepared_new(call->op, CONTAINER_OF(lane, struct buffer, object), &prepared, error));
    call->op = NULL;
    call_set_made(call, HANDLE_PREPARED, &prepared->object);
    return ATTND_OK;
}

static struct prepared *call_prepared(const struct call *call)
{
    return CONTAINER_OF(call->held[0], struct prepared, object);
}

static attnd_status run_wake(struct task *task)
{
    prepared_watch(call_prepared(call_of(task)));
    return ATTND_OK;
}

/* It is a client's only way to be noticed, so no quota may refuse it. Past the quota its peer waits instead.
 */
attnd_status verb_wake(struct call *call, attnd_error *error)
{
    struct object *object;

    TRY(call_get(call, "handle", HANDLE_PREPARED, call->arguments.handle, &object, error));
    if (charge_add(&call->request, call->peer->user->account, RESOURCE_REQUESTS, 1, NULL) != ATTND_OK)
        call->peer->awaited = call;
    return call_post(call, call_prepared(call)->task->queue->worker, NULL, run_wake);
}
