#include "daemon/server/verbs.h"

#include <inttypes.h>

#include "base/cleanup.h"
#include "proto/op/error.h"
#include "proto/op/expect.h"
#include "proto/op/validate.h"

struct sequence *call_made_sequence(const struct call *call)
{
    return CONTAINER_OF(call->made, struct sequence, object);
}

attnd_status call_make_sequence(struct call *call, struct queue *queue, const struct sequence_shape *shape,
                                bool is_mappable, attnd_error *error)
{
    struct sequence *sequence;

    TRY(sequence_new(&queue->object, &queue->worker->prefixes, shape, is_mappable, &sequence, error));
    call_set_made(call, HANDLE_SEQUENCE, &sequence->object);
    call->results.shape = *shape;
    call->results.layout = sequence->cache.layout;
    return ATTND_OK;
}

attnd_status call_get_sequence(struct call *call, attnd_error *error)
{
    struct object *object;

    TRY(call_get(call, "sequence", HANDLE_SEQUENCE, call->arguments.sequence, &object, error));
    call->sequence = CONTAINER_OF(object, struct sequence, object);
    call->use = (struct sequence_use){.sequence = call->sequence, .is_chained = call->arguments.chained};
    call->task.uses = &call->use;
    call->task.use_count = 1;
    return ATTND_OK;
}

attnd_status call_post_in_turn(struct call *call, attnd_status (*run)(struct task *task))
{
    struct queue *queue = queue_of_sequence(call->sequence);

    return call_post(call, queue->worker, queue, run);
}

attnd_status verb_sequence_new(struct call *call, attnd_error *error)
{
    struct queue *queue;

    TRY(sequence_shape_validate(&call->arguments.shape, error));
    TRY(call_get_queue(call, &queue, error));
    return call_make_sequence(call, queue, &call->arguments.shape, false, error);
}

static attnd_status run_fork(struct task *task)
{
    const struct call *call = call_of(task);

    return kv_cache_fork(&call_made_sequence(call)->cache, &call->sequence->cache, &task->error);
}

attnd_status verb_sequence_fork(struct call *call, attnd_error *error)
{
    TRY(call_get_sequence(call, error));
    TRY(call_make_sequence(call, queue_of_sequence(call->sequence), &call->sequence->wire.shape,
                           call->sequence->cache.pages.is_mappable, error));
    return call_post_in_turn(call, run_fork);
}

/* The fork gets a name instead of a handle. If its publisher was freed meanwhile, the name is over already.
 */
static attnd_status then_publish(struct call *call, attnd_error *error)
{
    struct handle *publisher = handles_find(&call->peer->handles, call->sequence->object.id);

    if (publisher)
        TRY(user_publish(call->peer->user, call->arguments.name, publisher, call_made_sequence(call), error));
    object_unref(TAKE(call->made));
    return ATTND_OK;
}

attnd_status verb_sequence_publish(struct call *call, attnd_error *error)
{
    if (!call->arguments.name[0])
        return error_set(error, ATTND_INVALID, "name: is empty");
    call->then = then_publish;
    return verb_sequence_fork(call, error);
}

attnd_status verb_sequence_open(struct call *call, attnd_error *error)
{
    struct sequence *snapshot = user_find_published(call->peer->user, call->arguments.name);
    struct queue *queue;

    TRY(call_get_queue(call, &queue, error));
    if (!snapshot)
        return error_set(error, ATTND_NOT_FOUND, "name: this user has published no \"%s\"",
                         call->arguments.name);
    if (snapshot->cache.pages.device != queue->worker->device)
        return error_set(
            error, ATTND_INVALID, "queue: is on %s, but \"%s\" lies on %s; open it on a queue there",
            queue->worker->device->info.name, call->arguments.name, snapshot->cache.pages.device->info.name);
    call_hold(call, &snapshot->object);
    call->sequence = snapshot;
    TRY(call_make_sequence(call, queue, &snapshot->wire.shape, snapshot->cache.pages.is_mappable, error));
    return call_post(call, queue->worker, NULL, run_fork);
}

static attnd_status run_truncate(struct task *task)
{
    const struct call *call = call_of(task);
    struct kv_cache *cache = &call->sequence->cache;
    const int64_t length = call->arguments.length, first_kept = (int64_t)cache->first_page * PAGE_ROWS;

    if (length > 0 && first_kept > 0 && length <= first_kept)
        return error_set(&task->error, ATTND_INVALID,
                         "length: is %" PRId64
                         ", but the sequence's window has kept only the tokens from %" PRId64 " on",
                         length, first_kept);
    kv_cache_truncate(cache, length);
    return ATTND_OK;
}

attnd_status verb_sequence_truncate(struct call *call, attnd_error *error)
{
    TRY(call_get_sequence(call, error));
    TRY(expect_range("length", call->arguments.length, 0, INT64_MAX, error));
    return call_post_in_turn(call, run_truncate);
}

static attnd_status run_length(struct task *task)
{
    struct call *call = call_of(task);

    call->results.length = call->sequence->cache.layers[call->arguments.layer].length;
    return ATTND_OK;
}

attnd_status verb_sequence_length(struct call *call, attnd_error *error)
{
    TRY(call_get_sequence(call, error));
    TRY(expect_range("layer", call->arguments.layer, 0, call->sequence->wire.shape.layers - 1, error));
    return call_post_in_turn(call, run_length);
}
