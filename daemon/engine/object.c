#include "daemon/engine/object.h"

#include <stdlib.h>

#include "proto/op/error.h"

static void object_release(struct task *release)
{
    struct object *object = CONTAINER_OF(release, struct object, release);
    struct task *on_freed = object->on_freed;

    if (object->type->begin_release && !object->type->begin_release(object))
        return;
    object->registry->count--;
    charge_repay(&object->handle);
    if (object->type->destroy)
        object->type->destroy(object);
    free(object);
    if (on_freed)
        on_freed->finish(on_freed);
}

attnd_status object_new(struct object_registry *registry, struct account *account,
                        const struct object_type *type, size_t size, void **object, attnd_error *error)
{
    struct charge handle = {0};

    TRY(charge_add(&handle, account, RESOURCE_HANDLES, 1, error));

    struct object *made = calloc(1, size);
    if (!made) {
        charge_repay(&handle);
        return error_no_memory(error);
    }
    made->type = type;
    made->registry = registry;
    made->account = account;
    made->id = ++registry->last_id;
    made->refs = 1;
    made->handle = handle;
    made->release.finish = object_release;
    registry->count++;
    *object = made;
    return ATTND_OK;
}

void object_unref(struct object *object)
{
    if (object && --object->refs == 0)
        object_release(&object->release);
}

void object_drop(struct object *object, struct task *on_freed)
{
    bool is_last = object->refs == 1;

    if (is_last)
        object->on_freed = on_freed;
    object_unref(object);
    if (!is_last)
        on_freed->finish(on_freed);
}

bool object_post_release(struct object *object, const struct device *device,
                         attnd_status (*run)(struct task *task))
{
    object->release.run = run;
    mailbox_post(device ? object->registry->workers[device->index] : object->registry->cleanup,
                 &object->release.link);
    return false;
}
