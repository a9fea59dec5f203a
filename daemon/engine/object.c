#include "daemon/engine/object.h"

#include <stdlib.h>

#include "daemon/engine/worker.h"
#include "proto/op/error.h"

static void object_release(struct task *release)
{
    struct object *object = CONTAINER_OF(release, struct object, release);
    struct task *mourner = object->mourner;

    if (object->type->let_go && !object->type->let_go(object))
        return;
    object->engine->objects--;
    charge_repay(&object->handle);
    object->type->free(object);
    if (mourner)
        mourner->finish(mourner);
}

attnd_status object_new(struct engine *engine, struct account *account, const struct object_type *type,
                        size_t size, void **object, attnd_error *error)
{
    struct charge handle = {0};

    TRY(charge_add(&handle, account, RESOURCE_HANDLES, 1, error));

    struct object *made = calloc(1, size);
    if (!made) {
        charge_repay(&handle);
        return error_no_memory(error);
    }
    made->type = type;
    made->engine = engine;
    made->account = account;
    made->id = ++engine->last_id;
    made->refs = 1;
    made->handle = handle;
    made->release.finish = object_release;
    engine->objects++;
    *object = made;
    return ATTND_OK;
}

void object_unref(struct object *object)
{
    if (object && --object->refs == 0)
        object_release(&object->release);
}

void object_drop(struct object *object, struct task *mourner)
{
    bool is_last = object->refs == 1;

    if (is_last)
        object->mourner = mourner;
    object_unref(object);
    if (!is_last)
        mourner->finish(mourner);
}

bool object_post_release(struct object *object, struct worker *worker,
                         attnd_status (*run)(struct task *task, struct worker *worker))
{
    object->release.run = run;
    if (worker)
        worker_post(worker, &object->release);
    else
        engine_post_chore(object->engine, &object->release);
    return false;
}
