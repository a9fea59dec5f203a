#include "daemon/device/lane.h"

#include <stdatomic.h>
#include <string.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* A faulted card never writes the signal word, so the driver is asked too, this often. */
#define QUERY_INTERVAL_NS (250 * NS_PER_US)

static const struct driver *driver_of(const struct lane *lane)
{
    return &lane->pool->card->driver;
}

static _Atomic uint32_t *signal_word(const struct lane *lane)
{
    return (_Atomic uint32_t *)(void *)(lane->host + LANE_BYTES);
}

static attnd_status open_streams(struct lane *lane, const int priorities[2], attnd_error *error)
{
    const struct driver *driver = driver_of(lane);

    for (int i = 0; i < 2; i++)
        TRY(driver_check(
            driver,
            driver->stream_create(&lane->streams[i].handle, DRIVER_STREAM_NON_BLOCKING, priorities[i]),
            "create a stream", error));
    return ATTND_OK;
}

static attnd_status open_event(const struct driver *driver, void **event, unsigned flags, attnd_error *error)
{
    return driver_check(driver, driver->event_create(event, flags), "create an event", error);
}

static void close_event(const struct driver *driver, void *event)
{
    if (event)
        driver->event_destroy(event);
}

attnd_status lane_open(struct lane *lane, struct pool *pool, const int priorities[2], attnd_error *error)
{
    const struct driver *driver = &pool->card->driver;
    void *host = NULL;

    *lane = (struct lane){.pool = pool, .error = ATTND_ERROR_INIT};
    TRY(open_streams(lane, priorities, error));
    TRY(open_event(driver, &lane->ended, DRIVER_EVENT_UNTIMED, error));
    for (int i = 0; i < TIMERS; i++) {
        TRY(open_event(driver, &lane->timers[i].start, 0, error));
        TRY(open_event(driver, &lane->timers[i].stop, 0, error));
    }
    TRY(driver_check(driver,
                     driver->host_allocate(&host, LANE_BYTES + LANE_ALIGNMENT, driver->runtime->bounce_flags),
                     "allocate pinned memory", error));
    lane->host = host;
    atomic_init(signal_word(lane), lane->ticket);
    TRY(driver_check(driver, driver->host_address(&lane->mapped, host, 0), "map pinned memory", error));
    TRY(pool_take(pool, LANE_BYTES, &lane->mirror, error));
    return pool_take_zeroed(pool, GPU_COUNTERS * sizeof(uint32_t), &lane->counters, error);
}

void lane_close(struct lane *lane)
{
    if (!lane->pool)
        return;

    const struct driver *driver = driver_of(lane);
    for (int i = 0; i < 2; i++) {
        if (lane->streams[i].handle) {
            driver->stream_synchronize(lane->streams[i].handle);
            driver->stream_destroy(lane->streams[i].handle);
        }
    }
    close_event(driver, lane->ended);
    for (int i = 0; i < TIMERS; i++) {
        close_event(driver, lane->timers[i].start);
        close_event(driver, lane->timers[i].stop);
    }
    if (lane->host)
        driver->host_free(lane->host);
    pool_give(lane->pool, lane->flush);
    pool_give(lane->pool, lane->mirror);
    pool_give(lane->pool, lane->counters);
}

uint64_t lane_room(const struct lane *lane)
{
    const uint64_t taken = lane->low + (LANE_BYTES - lane->high);

    return LANE_TENSOR_BYTES - MIN(taken, LANE_TENSOR_BYTES);
}

uint64_t lane_take_outbound(struct lane *lane, uint64_t bytes, bool mirrored)
{
    const uint64_t offset = lane->low;

    lane->low += ROUND_UP(bytes, LANE_ALIGNMENT);
    if (!mirrored)
        lane->sent = lane->low;
    return offset;
}

uint64_t lane_take_inbound(struct lane *lane, uint64_t bytes)
{
    lane->high -= ROUND_UP(bytes, LANE_ALIGNMENT);
    return lane->high;
}

static uint64_t lend_upload(struct gpu_stream *base, const void *data, size_t bytes)
{
    struct lane *lane = CONTAINER_OF(base, struct lane, stream.base);

    if (bytes > lane->high - lane->low)
        return stream_refuse_upload(base, data, bytes);

    const uint64_t offset = lane_take_outbound(lane, bytes, true);
    memcpy(lane->host + offset, data, bytes);
    return lane->mirror->memory.address + offset;
}

static void lend_launch(struct gpu_stream *base, const struct gpu_launch *launch)
{
    struct lane *lane = CONTAINER_OF(base, struct lane, stream.base);

    if (lane->sent < lane->low)
        stream_copy_in(&lane->stream, lane->mirror->memory.address + lane->sent, lane->host + lane->sent,
                       lane->low - lane->sent);
    lane->sent = lane->low;
    stream_launch(&lane->stream, launch);
}

void lane_begin(struct lane *lane, bool urgent)
{
    stream_init(&lane->stream, lane->pool->card, lane->streams[urgent].handle, &lane->error);
    lane->stream.base.launch = lend_launch;
    lane->stream.base.upload = lend_upload;
    lane->stream.base.counters = lane->counters->memory.address;
    lane->sent = lane->low = 0;
    lane->high = LANE_BYTES;
    lane->busy = true;
    for (int i = 0; i < TIMERS; i++)
        lane->timers[i].is_set = false;
    pool_await_zeroing(lane->pool, &lane->stream, &lane->streams[urgent].zeroings_seen);
}

/* A slice that failed half-way is waited for like any other, since its first half is using the memory. */
void lane_commit(struct lane *lane)
{
    const struct driver *driver = driver_of(lane);
    void *stream = lane->stream.handle;

    if (driver->stream_write &&
        driver->stream_write(stream, lane->mapped + LANE_BYTES, ++lane->ticket, 0) == DRIVER_OK) {
        lane->end = END_WORD;
        lane->next_query_ns = clock_ns() + QUERY_INTERVAL_NS;
    } else {
        lane->end = driver->event_record(lane->ended, stream) == DRIVER_OK ? END_EVENT : END_STREAM;
    }
}

static int query(struct lane *lane)
{
    if (lane->end == END_EVENT)
        return driver_of(lane)->event_query(lane->ended);
    if (lane->end == END_WORD) {
        if (atomic_load_explicit(signal_word(lane), memory_order_acquire) == lane->ticket)
            return DRIVER_OK;

        const uint64_t now = clock_ns();
        if (now < lane->next_query_ns)
            return DRIVER_NOT_READY;
        lane->next_query_ns = now + QUERY_INTERVAL_NS;
    }
    return driver_of(lane)->stream_query(lane->stream.handle);
}

bool lane_poll(struct lane *lane)
{
    const int code = lane->stream.status == ATTND_DEVICE ? DRIVER_OK : query(lane);

    if (code == DRIVER_NOT_READY)
        return false;
    /* Whatever the code, there is no telling any more what the card is still writing. */
    if (code != DRIVER_OK) {
        driver_fail(driver_of(lane), code, "finish a kernel", &lane->error);
        lane->stream.status = lane->error.status = ATTND_DEVICE;
    }
    pool_give(lane->pool, TAKE(lane->flush));
    lane->busy = false;
    return true;
}

void lane_flush_caches(struct lane *lane, uint64_t bytes)
{
    struct stream *stream = &lane->stream;

    if (stream->status == ATTND_OK)
        stream->status = pool_take(lane->pool, bytes, &lane->flush, stream->error);
    if (stream->status == ATTND_OK)
        stream_zero(stream, lane->flush->memory.address, bytes);
}

void lane_start_timer(struct lane *lane, enum timer timer)
{
    stream_record(&lane->stream, lane->timers[timer].start);
}

void lane_stop_timer(struct lane *lane, enum timer timer)
{
    stream_record(&lane->stream, lane->timers[timer].stop);
    lane->timers[timer].is_set = true;
}

/* Only a profile was asked for. A copy's time is for the trace, and is not worth failing an op over. */
uint64_t lane_read_timer(struct lane *lane, enum timer timer)
{
    float milliseconds = 0;

    if (!lane->timers[timer].is_set || lane->stream.status != ATTND_OK)
        return 0;

    const int code =
        driver_of(lane)->event_elapsed(&milliseconds, lane->timers[timer].start, lane->timers[timer].stop);
    if (timer == TIMER_KERNELS)
        stream_check(&lane->stream, code, "time a kernel");
    return milliseconds > 0 ? (uint64_t)((double)milliseconds * NS_PER_MS) : 0;
}
