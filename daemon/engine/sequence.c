#include "daemon/engine/sequence.h"

#include <stdlib.h>

#include "proto/op/error.h"

static attnd_status sequence_release_pages(struct task *release)
{
    kv_cache_truncate(&CONTAINER_OF(release, struct sequence, object.release)->cache, 0);
    return ATTND_OK;
}

static bool sequence_begin_release(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    if (counter_get(&sequence->cache.pages_held) > 0)
        return object_post_release(object, sequence->cache.device, sequence_release_pages);
    return true;
}

static void sequence_free(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    kv_cache_destroy(&sequence->cache);
    object_unref(sequence->queue);
    free(sequence);
}

attnd_status sequence_new(struct object *queue, struct device *device, const struct sequence_shape *shape,
                          struct sequence **sequence, attnd_error *error)
{
    static const struct object_type type = {sequence_begin_release, sequence_free};
    struct sequence *made;

    TRY(object_new(queue->registry, queue->account, &type,
                   sizeof *made + shape->layers * sizeof(struct kv_layer), (void **)&made, error));
    made->wire = (attnd_sequence){made->object.id, *shape};
    made->queue = queue;
    object_ref(queue);
    kv_cache_init(&made->cache, device, queue->account, shape, made->layers);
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

void sequence_fail_dependants(struct list *tasks, struct task *failed)
{
    for (unsigned i = 0; i < failed->use_count; i++)
        failed->uses[i].sequence->is_broken = failed->uses[i].sequence->is_marked = true;
    for (struct task *task = failed; (task = list_next(tasks, task, struct task, link));)
        for (unsigned i = 0; i < task->use_count; i++)
            if (task->uses[i].sequence->is_marked)
                fail_dependant(task);
    for (unsigned i = 0; i < failed->use_count; i++)
        failed->uses[i].sequence->is_marked = false;
}

void sequence_check_chain(struct task *task)
{
    for (const struct sequence_use *use = task->uses; use < task->uses + task->use_count; use++) {
        if (!use->is_chained)
            use->sequence->is_broken = false;
        else if (use->sequence->is_broken)
            fail_dependant(task);
    }
}
