/* A mock of ZLUDA's CUDA library, with only what attnd calls. With WRAPS_STREAMS it is like release 3, whose
 * streams are objects of its own. */
#include <stdio.h>
#include <stdlib.h>

#define EXPORT __declspec(dllexport)
#define INVALID_VALUE 1
#define STREAM_MAGIC 0x5A4C554441
#define OBJECT_STREAM 1

struct stream {
    long long magic;
    void *hip;
};

struct object {
    int status;
    void *hip;
};

EXPORT int cuInit(unsigned flags);
EXPORT int cuDeviceGetName(char *name, int capacity, int device);
EXPORT void *mock_stream_of(void *hip);

int cuInit(unsigned flags)
{
    return flags ? INVALID_VALUE : 0;
}

int cuDeviceGetName(char *name, int capacity, int device)
{
    snprintf(name, (size_t)capacity, "AMD Radeon RX 7900 XTX [ZLUDA]");
    return device ? INVALID_VALUE : 0;
}

#if WRAPS_STREAMS
EXPORT struct object zluda_get_hip_object(const struct stream *stream, int kind);

void *mock_stream_of(void *hip)
{
    struct stream *stream = malloc(sizeof *stream);

    if (stream)
        *stream = (struct stream){STREAM_MAGIC, hip};
    return stream;
}

struct object zluda_get_hip_object(const struct stream *stream, int kind)
{
    if (!stream || kind != OBJECT_STREAM || stream->magic != STREAM_MAGIC)
        return (struct object){INVALID_VALUE, NULL};
    return (struct object){0, stream->hip};
}
#else
void *mock_stream_of(void *hip)
{
    return hip;
}
#endif
