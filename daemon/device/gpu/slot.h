/* A slot holds one slice in flight: it has the streams, a bounce area, and a signal for the slice's end.
 * Slots share nothing but the card, so one's copies overlap another's kernels. It belongs to its device's
 * thread.
 *
 * The bounce area is pinned host memory that kernels can address. A slice takes from both ends:
 *
 *     | sent | unsent |          free          | inbound | signal |
 *     0      sent     low                      high      SLOT_BYTES
 *
 * What the slice sends to the card lies at the bottom, and what it gets back at the top. The mirror is device
 * memory laid out like the area; one copy brings the unsent part there before the next launch. */
#pragma once

#include "daemon/device/gpu/pool.h"

#define SLOT_ALIGNMENT 256

/* What a slice's tensors may take of the bounce area. The rest is for uploads. */
#define SLOT_TENSOR_BYTES (4 * MIB)
#define SLOT_BYTES (SLOT_TENSOR_BYTES + 256 * KIB)

/* The parts of a slice that the card's clock can time. */
enum timer {
    TIMER_COPY_IN,
    TIMER_KERNELS,
    TIMER_COPY_OUT,
    TIMERS,
};

struct gpu_slot {
    struct stream stream; /* the slice's */
    attnd_error error;
    bool busy;

    struct pool *pool;
    struct {
        void *handle; /* NULL until its first use */
        int priority;
        uint64_t zeroings_seen;
    } streams[2]; /* by urgency */
    struct block *counters;
    bool has_zero_counters;

    char *host;      /* the bounce area */
    uint64_t mapped; /* as kernels address it */
    struct block *mirror;
    uint64_t sent, low, high;

    enum {
        END_WORD,
        END_EVENT,
        END_STREAM
    } end;           /* what shows that the slice has ended */
    uint32_t ticket; /* what the signal word becomes */
    void *ended;
    uint64_t next_query_ns;

    struct {
        void *start, *stop;
        bool is_set; /* in this slice */
    } timers[TIMERS];
    struct block *flush;
};

/* `priorities` is by urgency. Needs slot_close() even if it fails. */
attnd_status slot_open(struct gpu_slot *slot, struct pool *pool, const int priorities[2], attnd_error *error);
void slot_close(struct gpu_slot *slot);

void slot_begin(struct gpu_slot *slot, bool urgent);
void slot_commit(struct gpu_slot *slot);

/* Whether the slice has ended, after which `stream.status` and the inbound bytes are final until the next
 * slot_begin(). It has ended if the card is lost. */
bool slot_poll(struct gpu_slot *slot);

/* How many more bytes tensors may take: a multiple of SLOT_ALIGNMENT. */
uint64_t slot_capacity(const struct gpu_slot *slot);

/* These return an offset into the bounce area. Bytes that are not `mirrored` are the caller's to send, and
 * must be taken before any that are. */
uint64_t slot_take_outbound(struct gpu_slot *slot, uint64_t bytes, bool mirrored);
uint64_t slot_take_inbound(struct gpu_slot *slot, uint64_t bytes);

/* Empties the card's caches by writing that many bytes. */
void slot_flush_caches(struct gpu_slot *slot, uint64_t bytes);

/* Time what is enqueued between the two calls, once in a slice. */
void slot_start_timer(struct gpu_slot *slot, enum timer timer);
void slot_stop_timer(struct gpu_slot *slot, enum timer timer);

/* After the slice has ended: the time, or 0 if the timer was not set. */
uint64_t slot_read_timer(struct gpu_slot *slot, enum timer timer);
