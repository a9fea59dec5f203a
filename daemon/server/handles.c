#include "daemon/server/handles.h"

#include <inttypes.h>

#include "proto/op/error.h"

/* The place of the first handle whose id is at least `id`. */
static size_t handles_place(const struct handles *handles, uint64_t id)
{
    size_t low = 0, high = handles->count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;

        if (handles->list[middle].object->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

attnd_status handles_add(struct handles *handles, enum handle_kind kind, struct object *object,
                         attnd_error *error)
{
    if (handles->count == handles->capacity) {
        size_t capacity = MAX(8, 2 * handles->capacity);
        struct handle *list = realloc(handles->list, capacity * sizeof *list);

        if (!list)
            return error_no_memory(error);
        handles->list = list;
        handles->capacity = capacity;
    }

    size_t place = handles_place(handles, object->id);
    memmove(&handles->list[place + 1], &handles->list[place],
            (handles->count++ - place) * sizeof(struct handle));
    handles->list[place] = (struct handle){.kind = kind, .object = object};
    object_ref(object);
    return ATTND_OK;
}

struct handle *handles_find(const struct handles *handles, uint64_t id)
{
    size_t place = handles_place(handles, id);

    return place < handles->count && handles->list[place].object->id == id ? &handles->list[place] : NULL;
}

attnd_status handles_get(const struct handles *handles, const char *field, enum handle_kind kind, uint64_t id,
                         struct object **object, attnd_error *error)
{
    static const char *const kinds[] = {"buffer", "queue", "sequence", "prepared op", "slab"};
    const struct handle *handle = handles_find(handles, id);

    if (!handle || handle->kind != kind)
        return error_set(error, ATTND_NOT_FOUND, "%s: this connection has no %s with handle %" PRIu64, field,
                         kinds[kind], id);
    *object = handle->object;
    return ATTND_OK;
}

struct object *handles_remove(struct handles *handles, struct handle *handle)
{
    struct object *object = handle->object;

    memmove(handle, handle + 1, (size_t)(&handles->list[--handles->count] - handle) * sizeof *handle);
    return object;
}
