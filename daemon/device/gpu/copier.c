#include "daemon/device/gpu/copier.h"

#include "base/cleanup.h"
#include "daemon/device/gpu/mapping.h"
#include "kernels/gpu/small/copy.h"
#include "kernels/gpu/small/small.h"
#include "proto/op/error.h"

#define BOUNCE_BYTES (4 * MIB)

static void begin(const struct copier *copier, struct stream *stream, attnd_error *error)
{
    stream_init(stream, copier->pool->card, NULL, error);
    stream_use_own(stream, &copier->pool->stream, copier->pool->priority);
}

/* It waits after a failure too, since what was enqueued before that still runs. */
static attnd_status await(struct stream *stream)
{
    if (stream->handle)
        stream_check(stream, stream->card->driver.stream_synchronize(stream->handle), "copy pages");
    return stream->status;
}

static void copy_within(struct stream *stream, const struct byte_copy *range)
{
    const struct view from = {.address = range->from, .column = 1, .type = TYPE_BOOL};
    const struct view to = {.address = range->to, .column = 1, .type = TYPE_BOOL};
    const struct copy copy = copy_between(&from, &to, (int64_t[]){1, 1, 1, (int64_t)range->bytes});

    gpu_transfer_enqueue(&stream->base, &copy, 0, copy_items(&copy));
}

static void copy_pinned(struct stream *stream, const struct byte_copies *copies,
                        const struct byte_copy *range)
{
    const struct mapping *pinned = mapping_of(copies->pinned);

    if (copies->direction == COPY_TO_DEVICE)
        stream_copy_in(stream, range->to, mapping_on_host(pinned, range->from), range->bytes);
    else
        stream_copy_out(stream, mapping_on_host(pinned, range->to), range->from, range->bytes);
}

static attnd_status copy_bounced(struct copier *copier, struct stream *stream, enum copy_direction direction,
                                 const struct byte_copy *range)
{
    const struct driver *driver = &stream->card->driver;

    if (!copier->bounce)
        TRY(driver_check(driver,
                         driver->host_allocate(&copier->bounce, BOUNCE_BYTES, driver->runtime->bounce_flags),
                         "allocate pinned memory", stream->error));
    for (uint64_t done = 0; done < range->bytes; done += BOUNCE_BYTES) {
        const uint64_t bytes = MIN(range->bytes - done, BOUNCE_BYTES);

        if (direction == COPY_TO_DEVICE) {
            memcpy(copier->bounce, (const void *)(uintptr_t)(range->from + done), bytes);
            stream_copy_in(stream, range->to + done, copier->bounce, bytes);
            TRY(await(stream));
        } else {
            stream_copy_out(stream, copier->bounce, range->from + done, bytes);
            TRY(await(stream));
            memcpy((void *)(uintptr_t)(range->to + done), copier->bounce, bytes);
        }
    }
    return ATTND_OK;
}

attnd_status copier_copy(struct copier *copier, const struct byte_copies *copies, attnd_error *error)
{
    struct stream stream;

    begin(copier, &stream, error);
    for (const struct byte_copy *range = copies->list; range < copies->list + copies->count; range++) {
        if (copies->direction == COPY_WITHIN_DEVICE)
            copy_within(&stream, range);
        else if (copies->pinned)
            copy_pinned(&stream, copies, range);
        else
            TRY(copy_bounced(copier, &stream, copies->direction, range));
    }
    return await(&stream);
}

attnd_status copier_zero(struct copier *copier, uint64_t address, uint64_t bytes, attnd_error *error)
{
    struct stream stream;

    begin(copier, &stream, error);
    stream_zero(&stream, address, bytes);
    return await(&stream);
}

void copier_trim(struct copier *copier)
{
    if (copier->bounce)
        copier->pool->card->driver.host_free(TAKE(copier->bounce));
}
