#include "driver/stream.h"

#include "base/macros.h"
#include "proto/op/error.h"

static struct stream *stream_of(struct gpu_stream *base)
{
    return CONTAINER_OF(base, struct stream, base);
}

void stream_check(struct stream *stream, int code, const char *action)
{
    if (stream->status == ATTND_OK)
        stream->status = driver_check(&stream->card->driver, code, action, stream->error);
}

void stream_use_own(struct stream *stream, void **handle, int priority)
{
    if (!*handle)
        stream_check(stream, stream->card->driver.stream_create(handle, DRIVER_STREAM_NON_BLOCKING, priority),
                     "create a stream");
    stream->handle = *handle;
}

void stream_launch(struct stream *stream, const struct gpu_launch *launch)
{
    const struct driver *driver = &stream->card->driver;
    void *function = NULL;

    if (stream->status != ATTND_OK || launch->blocks == 0)
        return;
    stream->status = card_find_kernel(stream->card, launch, &function, stream->error);
    if (stream->status == ATTND_OK)
        stream_check(stream, driver->runtime->launch(driver, function, launch, stream->handle),
                     "launch a kernel");
}

void stream_zero(struct stream *stream, uint64_t address, uint64_t bytes)
{
    if (stream->status == ATTND_OK && bytes > 0)
        stream_check(stream, stream->card->driver.fill(address, 0, bytes, stream->handle),
                     "clear GPU memory");
}

void stream_copy_in(struct stream *stream, uint64_t address, const void *host, uint64_t bytes)
{
    if (stream->status == ATTND_OK)
        stream_check(stream, stream->card->driver.copy_in(address, host, bytes, stream->handle),
                     "copy to the GPU");
}

void stream_copy_out(struct stream *stream, void *host, uint64_t address, uint64_t bytes)
{
    if (stream->status == ATTND_OK)
        stream_check(stream, stream->card->driver.copy_out(host, address, bytes, stream->handle),
                     "copy from the GPU");
}

void stream_record(struct stream *stream, void *event)
{
    if (stream->status == ATTND_OK)
        stream_check(stream, stream->card->driver.event_record(event, stream->handle), "record an event");
}

static void base_launch(struct gpu_stream *base, const struct gpu_launch *launch)
{
    stream_launch(stream_of(base), launch);
}

static void base_zero(struct gpu_stream *base, uint64_t address, uint64_t bytes)
{
    stream_zero(stream_of(base), address, bytes);
}

uint64_t stream_refuse_upload(struct gpu_stream *base, const void *data, size_t bytes)
{
    struct stream *stream = stream_of(base);

    (void)data;
    if (stream->status == ATTND_OK)
        stream->status =
            error_set(stream->error, ATTND_UNSUPPORTED, "no room for %zu bytes of kernel arguments", bytes);
    return 0;
}

static void base_encode_tensor_map(struct gpu_stream *base, const struct gpu_tensor_map *map,
                                   unsigned char encoded[128])
{
    struct stream *stream = stream_of(base);
    const struct driver *driver = &stream->card->driver;

    stream_check(stream, driver->runtime->encode_tensor_map(driver, map, encoded), "encode a tensor map");
}

void stream_init(struct stream *stream, struct card *card, void *handle, attnd_error *error)
{
    *stream = (struct stream){
        .base = {.launch = base_launch,
                 .zero = base_zero,
                 .upload = stream_refuse_upload,
                 .encode_tensor_map = base_encode_tensor_map},
        .card = card,
        .handle = handle,
        .error = error,
    };
}
