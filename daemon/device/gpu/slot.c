#include "daemon/device/gpu/slot.h"

#include <stdatomic.h>
#include <string.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "proto/op/error.h"

/* A faulted card never writes the signal word, so the driver is asked too, this often. */
#define QUERY_INTERVAL_NS (250 * NS_PER_US)

static const struct driver *driver_of(const struct gpu_slot *slot)
{
    return &slot->pool->card->driver;
}

static _Atomic uint32_t *signal_word(const struct gpu_slot *slot)
{
    return (_Atomic uint32_t *)(void *)(slot->host + SLOT_BYTES);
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

attnd_status slot_open(struct gpu_slot *slot, struct pool *pool, const int priorities[2], attnd_error *error)
{
    const struct driver *driver = &pool->card->driver;
    void *host = NULL;

    *slot = (struct gpu_slot){.pool = pool, .error = ATTND_ERROR_INIT};
    for (int i = 0; i < 2; i++)
        slot->streams[i].priority = priorities[i];
    TRY(open_event(driver, &slot->ended, DRIVER_EVENT_UNTIMED, error));
    for (int i = 0; i < TIMERS; i++) {
        TRY(open_event(driver, &slot->timers[i].start, 0, error));
        TRY(open_event(driver, &slot->timers[i].stop, 0, error));
    }
    TRY(driver_check(driver,
                     driver->host_allocate(&host, SLOT_BYTES + SLOT_ALIGNMENT, driver->runtime->bounce_flags),
                     "allocate pinned memory", error));
    slot->host = host;
    atomic_init(signal_word(slot), slot->ticket);
    TRY(driver_check(driver, driver->host_address(&slot->mapped, host, 0), "map pinned memory", error));
    TRY(pool_take(pool, SLOT_BYTES, &slot->mirror, error));
    return pool_take(pool, GPU_COUNTERS * sizeof(uint64_t), &slot->counters, error);
}

void slot_close(struct gpu_slot *slot)
{
    if (!slot->pool)
        return;

    const struct driver *driver = driver_of(slot);
    for (int i = 0; i < 2; i++) {
        if (slot->streams[i].handle) {
            driver->stream_synchronize(slot->streams[i].handle);
            driver->stream_destroy(slot->streams[i].handle);
        }
    }
    close_event(driver, slot->ended);
    for (int i = 0; i < TIMERS; i++) {
        close_event(driver, slot->timers[i].start);
        close_event(driver, slot->timers[i].stop);
    }
    if (slot->host)
        driver->host_free(slot->host);
    pool_give(slot->pool, slot->flush);
    pool_give(slot->pool, slot->mirror);
    pool_give(slot->pool, slot->counters);
}

uint64_t slot_capacity(const struct gpu_slot *slot)
{
    const uint64_t taken = slot->low + (SLOT_BYTES - slot->high);

    return SLOT_TENSOR_BYTES - MIN(taken, SLOT_TENSOR_BYTES);
}

uint64_t slot_take_outbound(struct gpu_slot *slot, uint64_t bytes, bool mirrored)
{
    const uint64_t offset = slot->low;

    slot->low += ROUND_UP(bytes, SLOT_ALIGNMENT);
    if (!mirrored)
        slot->sent = slot->low;
    return offset;
}

uint64_t slot_take_inbound(struct gpu_slot *slot, uint64_t bytes)
{
    slot->high -= ROUND_UP(bytes, SLOT_ALIGNMENT);
    return slot->high;
}

static uint64_t slot_upload(struct gpu_stream *base, const void *data, size_t bytes)
{
    struct gpu_slot *slot = CONTAINER_OF(base, struct gpu_slot, stream.base);

    if (bytes > slot->high - slot->low)
        return stream_refuse_upload(base, data, bytes);

    const uint64_t offset = slot_take_outbound(slot, bytes, true);
    memcpy(slot->host + offset, data, bytes);
    return slot->mirror->memory.address + offset;
}

static void launch_after_uploads(struct gpu_stream *base, const struct gpu_launch *launch)
{
    struct gpu_slot *slot = CONTAINER_OF(base, struct gpu_slot, stream.base);

    if (slot->sent < slot->low)
        stream_copy_in(&slot->stream, slot->mirror->memory.address + slot->sent, slot->host + slot->sent,
                       slot->low - slot->sent);
    slot->sent = slot->low;
    stream_launch(&slot->stream, launch);
}

void slot_begin(struct gpu_slot *slot, bool urgent)
{
    stream_init(&slot->stream, slot->pool->card, NULL, &slot->error);
    stream_use_own(&slot->stream, &slot->streams[urgent].handle, slot->streams[urgent].priority);
    if (!slot->has_zero_counters)
        stream_zero(&slot->stream, slot->counters->memory.address, slot->counters->memory.bytes);
    slot->has_zero_counters |= slot->stream.status == ATTND_OK;
    slot->stream.base.launch = launch_after_uploads;
    slot->stream.base.upload = slot_upload;
    slot->stream.base.counters = slot->counters->memory.address;
    slot->sent = slot->low = 0;
    slot->high = SLOT_BYTES;
    slot->busy = true;
    for (int i = 0; i < TIMERS; i++)
        slot->timers[i].is_set = false;
    pool_await_zeroing(slot->pool, &slot->stream, &slot->streams[urgent].zeroings_seen);
}

/* A slice that failed half-way is waited for like any other, since its first half is using the memory. */
void slot_commit(struct gpu_slot *slot)
{
    const struct driver *driver = driver_of(slot);
    void *stream = slot->stream.handle;

    if (driver->stream_write &&
        driver->stream_write(stream, slot->mapped + SLOT_BYTES, ++slot->ticket, 0) == DRIVER_OK) {
        slot->end = END_WORD;
        slot->next_query_ns = clock_ns() + QUERY_INTERVAL_NS;
    } else {
        slot->end = driver->event_record(slot->ended, stream) == DRIVER_OK ? END_EVENT : END_STREAM;
    }
}

static int query(struct gpu_slot *slot)
{
    if (slot->end == END_EVENT)
        return driver_of(slot)->event_query(slot->ended);
    if (slot->end == END_WORD) {
        if (atomic_load_explicit(signal_word(slot), memory_order_acquire) == slot->ticket)
            return DRIVER_OK;

        const uint64_t now = clock_ns();
        if (now < slot->next_query_ns)
            return DRIVER_NOT_READY;
        slot->next_query_ns = now + QUERY_INTERVAL_NS;
    }
    return driver_of(slot)->stream_query(slot->stream.handle);
}

bool slot_poll(struct gpu_slot *slot)
{
    const int code = slot->stream.status == ATTND_DEVICE ? DRIVER_OK : query(slot);

    if (code == DRIVER_NOT_READY)
        return false;
    /* Whatever the code, there is no telling any more what the card is still writing. */
    if (code != DRIVER_OK) {
        driver_fail(driver_of(slot), code, "finish a kernel", &slot->error);
        slot->stream.status = slot->error.status = ATTND_DEVICE;
    }
    pool_give(slot->pool, TAKE(slot->flush));
    slot->busy = false;
    return true;
}

void slot_flush_caches(struct gpu_slot *slot, uint64_t bytes)
{
    struct stream *stream = &slot->stream;

    if (stream->status == ATTND_OK)
        stream->status = pool_take(slot->pool, bytes, &slot->flush, stream->error);
    if (stream->status == ATTND_OK)
        stream_zero(stream, slot->flush->memory.address, bytes);
}

void slot_start_timer(struct gpu_slot *slot, enum timer timer)
{
    stream_record(&slot->stream, slot->timers[timer].start);
}

void slot_stop_timer(struct gpu_slot *slot, enum timer timer)
{
    stream_record(&slot->stream, slot->timers[timer].stop);
    slot->timers[timer].is_set = true;
}

/* Only a profile was asked for. A copy's time is for the trace, and is not worth failing an op over. */
uint64_t slot_read_timer(struct gpu_slot *slot, enum timer timer)
{
    float milliseconds = 0;

    if (!slot->timers[timer].is_set || slot->stream.status != ATTND_OK)
        return 0;

    const int code =
        driver_of(slot)->event_elapsed(&milliseconds, slot->timers[timer].start, slot->timers[timer].stop);
    if (timer == TIMER_KERNELS)
        stream_check(&slot->stream, code, "time a kernel");
    return milliseconds > 0 ? (uint64_t)((double)milliseconds * NS_PER_MS) : 0;
}
