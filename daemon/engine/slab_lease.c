#include "daemon/engine/slab_lease.h"

#include "base/cleanup.h"
#include "proto/op/error.h"

static attnd_status lease_close_slab(struct task *release)
{
    slab_close(TAKE(CONTAINER_OF(release, struct slab_lease, object.release)->open.slab));
    return ATTND_OK;
}

static bool lease_begin_release(struct object *object)
{
    struct slab_lease *lease = CONTAINER_OF(object, struct slab_lease, object);

    return !lease->open.slab || object_post_release(object, lease->device, lease_close_slab);
}

attnd_status slab_lease_new(struct object_registry *registry, const struct page_kind *kind,
                            struct slab_lease **lease, attnd_error *error)
{
    static const struct object_type type = {.begin_release = lease_begin_release};

    TRY(object_new(registry, kind->account, &type, sizeof **lease, (void **)lease, error));
    (*lease)->device = kind->device;
    return ATTND_OK;
}
