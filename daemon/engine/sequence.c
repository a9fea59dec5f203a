#include "daemon/engine/sequence.h"

#include <stdlib.h>

#include "proto/op/error.h"
#include "proto/op/tensor.h"

#define ROW_ALIGNMENT 8

_Static_assert(ROW_ALIGNMENT *PAGE_ROWS % PAGE_ALIGNMENT == 0, "every page must start aligned");

static attnd_status sequence_release_pages(struct task *release, struct worker *worker)
{
    (void)worker;
    sequence_truncate(CONTAINER_OF(release, struct sequence, object.release), 0);
    return ATTND_OK;
}

static bool sequence_let_go(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    if (counter_get(&sequence->pages_held) > 0)
        return object_post_release(object, sequence->queue->worker, sequence_release_pages);
    return true;
}

static void sequence_free(struct object *object)
{
    struct sequence *sequence = CONTAINER_OF(object, struct sequence, object);

    for (uint32_t i = 0; i < sequence->wire.shape.layers; i++)
        free((void *)sequence->layers[i].pages);
    charge_repay(&sequence->table_bytes);
    object_unref(&sequence->queue->object);
    free(sequence);
}

attnd_status sequence_new(struct queue *queue, const struct sequence_shape *shape, struct sequence **sequence,
                          attnd_error *error)
{
    static const struct object_type type = {sequence_let_go, sequence_free};
    struct sequence *made;
    uint64_t column_bytes = (uint64_t)shape->kv_heads * PAGE_ROWS * dtype_size(shape->dtype);

    TRY(object_new(queue->object.engine, queue->object.account, &type,
                   sizeof *made + shape->layers * sizeof(struct layer), (void **)&made, error));
    made->wire = (attnd_sequence){made->object.id, *shape};
    made->queue = queue;
    object_ref(&queue->object);
    made->k_row = ROUND_UP((int64_t)shape->head_dim, ROW_ALIGNMENT);
    made->v_row = ROUND_UP((int64_t)shape->head_dim_v, ROW_ALIGNMENT);
    made->k_bytes = column_bytes * (uint64_t)made->k_row;
    made->page_bytes = column_bytes * (uint64_t)(made->k_row + made->v_row);
    *sequence = made;
    return ATTND_OK;
}

static attnd_status layer_make_room(struct sequence *sequence, struct layer *layer, size_t count,
                                    attnd_error *error)
{
    if (count <= layer->capacity)
        return ATTND_OK;

    size_t capacity = MAX(count, 2 * layer->capacity);
    TRY(charge_add(&sequence->table_bytes, sequence->object.account, RESOURCE_HOST_BYTES,
                   (capacity - layer->capacity) * sizeof(struct page *), error));

    void *pages = realloc((void *)layer->pages, capacity * sizeof(struct page *));
    if (!pages)
        return error_no_memory(error);
    layer->pages = (struct page **)pages;
    layer->capacity = capacity;
    return ATTND_OK;
}

attnd_status sequence_fork(struct sequence *sequence, const struct sequence *source, attnd_error *error)
{
    for (uint32_t i = 0; i < source->wire.shape.layers; i++) {
        const struct layer *from = &source->layers[i];
        struct layer *to = &sequence->layers[i];

        TRY(layer_make_room(sequence, to, from->page_count, error));
        for (; to->page_count < from->page_count; to->page_count++) {
            to->pages[to->page_count] = from->pages[to->page_count];
            to->pages[to->page_count]->refs++;
        }
        to->length = from->length;
        counter_add(&sequence->pages_held, to->page_count);
    }
    return ATTND_OK;
}

attnd_status sequence_reserve(struct sequence *sequence, struct layer *layer, int64_t length,
                              attnd_error *error)
{
    size_t count = (size_t)DIV_UP(length, PAGE_ROWS);

    if (count <= layer->page_count)
        return ATTND_OK;
    TRY(layer_make_room(sequence, layer, count, error));
    TRY(pages_new(sequence->queue->worker, sequence->object.account, sequence->page_bytes,
                  count - layer->page_count, layer->pages + layer->page_count, error));
    counter_add(&sequence->pages_held, count - layer->page_count);
    layer->page_count = count;
    return ATTND_OK;
}

void sequence_set_length(struct sequence *sequence, struct layer *layer, int64_t length)
{
    layer->length = length;
    while (layer->page_count > (size_t)DIV_UP(length, PAGE_ROWS)) {
        page_unref(layer->pages[--layer->page_count]);
        counter_add(&sequence->pages_held, (uint64_t)-1);
    }
}

void sequence_truncate(struct sequence *sequence, int64_t length)
{
    for (uint32_t i = 0; i < sequence->wire.shape.layers; i++)
        sequence_set_length(sequence, &sequence->layers[i], MIN(sequence->layers[i].length, length));
}
