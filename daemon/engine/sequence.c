#include "daemon/engine/sequence.h"

#include <stdlib.h>

#include "daemon/engine/worker.h"
#include "proto/op/error.h"

static attnd_status sequence_release_pages(struct task *release, struct worker *worker)
{
    (void)worker;
    kv_cache_truncate(&CONTAINER_OF(release, struct sequence, object.release)->cache, 0);
    return ATTND_OK;
}

static bool sequence_let_go(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    if (counter_get(&sequence->cache.pages_held) > 0)
        return object_post_release(object, sequence->queue->worker, sequence_release_pages);
    return true;
}

static void sequence_free(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    kv_cache_destroy(&sequence->cache);
    object_unref(&sequence->queue->object);
    free(sequence);
}

attnd_status sequence_new(struct queue *queue, const struct sequence_shape *shape, struct sequence **sequence,
                          attnd_error *error)
{
    static const struct object_type type = {sequence_let_go, sequence_free};
    struct sequence *made;

    TRY(object_new(queue->object.engine, queue->object.account, &type,
                   sizeof *made + shape->layers * sizeof(struct kv_layer), (void **)&made, error));
    made->wire = (attnd_sequence){made->object.id, *shape};
    made->queue = queue;
    object_ref(&queue->object);
    kv_cache_init(&made->cache, queue->worker->device, queue->object.account, shape, made->layers);
    *sequence = made;
    return ATTND_OK;
}
