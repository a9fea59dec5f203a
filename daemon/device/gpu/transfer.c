#include "daemon/device/gpu/transfer.h"

#include <string.h>

#include "kernels/gpu/small/small.h"

/* A part is a multiple of this, but for the last. */
#define GRAIN SLOT_ALIGNMENT

/* The card copies one piece while the next is packed. */
#define PIECE_BYTES (512 * KIB)

/* Runs shorter than this waste most of the bus and of each cache line. */
#define SHORT_RUN_BYTES 64

void transfer_plan(struct transfer *transfer, struct view *view, unsigned number, const struct extent *extent,
                   struct memory *pinned)
{
    *transfer = (struct transfer){.view = number, .access = extent->access};
    stage_plan(&transfer->stage, view, extent);
    view->address = transfer->stage.origin;
    if (pinned && stage_run_bytes(&transfer->stage) >= SHORT_RUN_BYTES)
        transfer->pinned = mapping_of(pinned);
}

uint64_t transfer_stage_inline(struct transfer *transfer, struct gpu_slot *slot)
{
    const uint64_t bytes = transfer->stage.bytes;
    const bool written = transfer->access & ACCESS_WRITE;
    const uint64_t offset = written ? slot_take_inbound(slot, bytes) : slot_take_outbound(slot, bytes, true);

    /* The area holds other clients' tensors, which no fault in a kernel may turn into this one's result. */
    if (transfer->access & ACCESS_READ)
        stage_pack(&transfer->stage, slot->host + offset, 0, bytes);
    else
        memset(slot->host + offset, 0, bytes);
    if (!written)
        return slot->mirror->memory.address + offset;

    transfer->readback = slot->host + offset;
    transfer->readback_bytes = transfer->moved = bytes;
    return slot->mapped + offset;
}

/* Low guesses: the bus's for pinned memory, and otherwise one thread's. */
static uint64_t bytes_per_ns(const struct transfer *transfer)
{
    if (transfer->pinned)
        return 24;
    return stage_run_bytes(&transfer->stage) >= SHORT_RUN_BYTES ? 4 : 1;
}

uint64_t transfer_cost_ns(const struct transfer *transfer)
{
    const uint64_t trips = transfer->access == (ACCESS_READ | ACCESS_WRITE) ? 2 : 1;

    return trips * transfer->stage.bytes / bytes_per_ns(transfer);
}

static uint64_t next_part(const struct transfer *transfer, const struct gpu_slot *slot, uint64_t *budget_ns)
{
    const uint64_t rate = bytes_per_ns(transfer);
    uint64_t bytes = transfer->stage.bytes - transfer->moved;

    if (*budget_ns < bytes / rate)
        bytes = MIN(bytes, ROUND_UP(*budget_ns * rate, GRAIN));
    if (!transfer->pinned)
        bytes = MIN(bytes, slot_capacity(slot));
    *budget_ns -= MIN(*budget_ns, bytes / rate);
    return bytes;
}

/* The copy engines take a tensor with no gaps, and a kernel any other. */
static void move_pinned(const struct transfer *transfer, struct stream *stream, uint64_t bytes, bool to_card)
{
    const struct stage *stage = &transfer->stage;
    const uint64_t first = transfer->moved;

    if (stage_run_bytes(stage) == stage->bytes) {
        char *host = mapping_on_host(transfer->pinned, stage->copy.src + first);

        if (to_card)
            stream_copy_in(stream, stage->copy.dst + first, host, bytes);
        else
            stream_copy_out(stream, host, stage->copy.dst + first, bytes);
        return;
    }

    struct copy copy = stage->copy;
    copy.src = mapping_on_card(transfer->pinned, copy.src);
    if (!to_card)
        copy = copy_reversed(&copy);
    gpu_transfer_enqueue(&stream->base, &copy, first / copy.unit, (first + bytes) / copy.unit);
}

static void send_bounced(const struct transfer *transfer, struct gpu_slot *slot, uint64_t bytes)
{
    char *part = slot->host + slot_take_outbound(slot, bytes, false);

    for (uint64_t done = 0; done < bytes; done += PIECE_BYTES) {
        const uint64_t first = transfer->moved + done, piece = MIN(bytes - done, PIECE_BYTES);

        stage_pack(&transfer->stage, part + done, first, piece);
        stream_copy_in(&slot->stream, transfer->stage.copy.dst + first, part + done, piece);
    }
}

static void fetch_bounced(struct transfer *transfer, struct gpu_slot *slot, uint64_t bytes)
{
    char *part = slot->host + slot_take_inbound(slot, bytes);

    stream_copy_out(&slot->stream, part, transfer->stage.copy.dst + transfer->moved, bytes);
    transfer->readback = part;
    transfer->readback_bytes = bytes;
}

bool transfer_send(struct transfer *transfer, struct gpu_slot *slot, uint64_t *budget_ns)
{
    /* As in transfer_stage_inline(), an output must not start out as someone else's data. */
    if (!(transfer->access & ACCESS_READ)) {
        stream_zero(&slot->stream, transfer->stage.copy.dst, transfer->stage.bytes);
        return true;
    }

    const uint64_t bytes = next_part(transfer, slot, budget_ns);
    if (bytes > 0 && transfer->pinned)
        move_pinned(transfer, &slot->stream, bytes, true);
    else if (bytes > 0)
        send_bounced(transfer, slot, bytes);
    transfer->moved += bytes;
    if (transfer->moved < transfer->stage.bytes)
        return false;
    transfer->moved = 0;
    return true;
}

bool transfer_fetch(struct transfer *transfer, struct gpu_slot *slot, uint64_t *budget_ns)
{
    if (!(transfer->access & ACCESS_WRITE))
        return true;

    const uint64_t bytes = next_part(transfer, slot, budget_ns);
    if (bytes > 0 && transfer->pinned)
        move_pinned(transfer, &slot->stream, bytes, false);
    else if (bytes > 0)
        fetch_bounced(transfer, slot, bytes);
    transfer->moved += bytes;
    return transfer->moved == transfer->stage.bytes;
}

void transfer_deliver(struct transfer *transfer)
{
    if (transfer->readback_bytes == 0)
        return;
    stage_unpack(&transfer->stage, transfer->readback, transfer->moved - transfer->readback_bytes,
                 transfer->readback_bytes);
    transfer->readback_bytes = 0;
}
