#include "daemon/engine/sequence.h"

#include "proto/op/error.h"

static attnd_status sequence_release_pages(struct task *release)
{
    kv_cache_clear(&CONTAINER_OF(release, struct sequence, object.release)->cache);
    return ATTND_OK;
}

static bool sequence_begin_release(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    if (counter_get(&sequence->cache.pages_held) > 0 || sequence->cache.model)
        return object_post_release(object, sequence->cache.pages.device, sequence_release_pages);
    return true;
}

static void sequence_destroy(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    kv_cache_destroy(&sequence->cache);
    object_unref(sequence->queue);
}

attnd_status sequence_new(struct object *queue, struct prefix_cache *prefixes,
                          const struct sequence_shape *shape, bool is_mappable, struct sequence **sequence,
                          attnd_error *error)
{
    static const struct object_type type = {sequence_begin_release, sequence_destroy};
    struct sequence *made;

    TRY(object_new(queue->registry, queue->account, &type,
                   sizeof *made + shape->layers * sizeof(struct kv_layer), (void **)&made, error));
    made->wire = (attnd_sequence){made->object.id, *shape};
    made->queue = queue;
    list_init(&made->uses);
    object_ref(queue);
    kv_cache_init(&made->cache, prefixes, queue->account, shape, is_mappable, made->layers);
    *sequence = made;
    return ATTND_OK;
}

static void fail_dependant(struct task *task)
{
    if (!task_has_failed(task))
        error_set(
            &task->error, ATTND_DEPENDENCY,
            "sequences: an append ahead of this request failed; wait for what is in flight, then retry it");
}

/* It stops at the next append, which passes the failure on when it ends. A long chain thus takes linear time.
 */
static void fail_dependants(struct sequence_use *use)
{
    struct sequence *sequence = use->sequence;

    sequence->is_broken = true;
    while ((use = list_next(&sequence->uses, use, struct sequence_use, link))) {
        fail_dependant(use->task);
        if (use->task->appends)
            return;
    }
}

void sequence_uses_begin(struct task *task)
{
    for (unsigned i = 0; i < task->use_count; i++) {
        struct sequence_use *use = &task->uses[i];

        use->task = task;
        list_append(&use->sequence->uses, &use->link);
        if (!use->is_chained)
            use->sequence->is_broken = false;
        else if (use->sequence->is_broken)
            fail_dependant(task);
    }
}

void sequence_uses_end(struct task *task)
{
    for (unsigned i = 0; i < task->use_count; i++) {
        struct sequence_use *use = &task->uses[i];

        if (task->appends && task_has_failed(task))
            fail_dependants(use);
        list_remove(&use->link);
    }
}
