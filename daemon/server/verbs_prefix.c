#include "daemon/server/verbs.h"

#include <inttypes.h>

#include "daemon/engine/buffer.h"
#include "daemon/engine/slab_lease.h"
#include "daemon/kv/reservation.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/expect.h"
#include "proto/op/validate.h"

static attnd_status call_get_matched_sequence(struct call *call, attnd_error *error)
{
    TRY(call_get_sequence(call, error));
    if (!call->sequence->cache.pages.is_mappable)
        return error_set(error, ATTND_INVALID,
                         "sequence: %s takes only one from sequence_match, or a fork of one",
                         verb_names[call->verb]);
    return ATTND_OK;
}

/* Finds that many bytes at the call's `buffer` and `offset`. */
static attnd_status call_get_bytes(struct call *call, uint64_t bytes, char **data, attnd_error *error)
{
    const uint64_t offset = call->arguments.offset;
    struct object *object;

    TRY(call_get(call, "buffer", HANDLE_BUFFER, call->arguments.buffer, &object, error));
    call->buffer = CONTAINER_OF(object, struct buffer, object);

    const attnd_buffer *buffer = &call->buffer->wire;
    if (buffer->kind != BUFFER_HOST)
        return error_set(error, ATTND_INVALID, "buffer: %s needs a host buffer", verb_names[call->verb]);
    if (offset > buffer->bytes || bytes > buffer->bytes - offset)
        return error_set(error, ATTND_INVALID,
                         "buffer: has %" PRIu64 " bytes, but %" PRIu64 " are needed from offset %" PRIu64,
                         buffer->bytes, bytes, offset);
    *data = buffer->data + offset;
    return ATTND_OK;
}

static attnd_status call_get_prompt(struct call *call, int64_t most, attnd_error *error)
{
    const int64_t count = call->arguments.count;
    char *tokens = NULL;

    TRY(expect_range("count", count, 0, most, error));
    if (count > 0)
        TRY(call_get_bytes(call, (uint64_t)count * sizeof(int64_t), &tokens, error));
    return prompt_init(&call->prompt, call->peer->user->account, tokens, count, error);
}

static uint64_t step_end_ns(const struct call *call)
{
    return clock_ns() + call->worker->device->info.slice_ns;
}

static attnd_status run_match(struct task *task)
{
    struct call *call = call_of(task);
    const struct arguments *arguments = &call->arguments;
    struct kv_cache *cache = &call_made_sequence(call)->cache;

    if (!cache->model)
        TRY(prefix_model_get(cache->prefixes, &cache->pages, &arguments->shape, arguments->digest,
                             arguments->name, &cache->model, &task->error));
    cache->window = arguments->window;

    attnd_status status = kv_match_step(&call->match, cache, &call->prompt, step_end_ns(call), &task->error);
    task->waits_for_disk = call->match.is_waiting;
    call->results.length = cache->layers[0].length;
    return status;
}

attnd_status verb_sequence_match(struct call *call, attnd_error *error)
{
    struct queue *queue;

    TRY(sequence_shape_validate(&call->arguments.shape, error));
    TRY(expect_range("window", call->arguments.window, 0, LIMIT_LENGTH, error));
    TRY(call_get_queue(call, &queue, error));
    TRY(call_get_prompt(call, LIMIT_LENGTH, error));
    TRY(call_make_sequence(call, queue, &call->arguments.shape, true, error));
    return call_post(call, queue->worker, queue, run_match);
}

static attnd_status run_reserve(struct task *task)
{
    const struct call *call = call_of(task);

    return kv_reservation_extend(&call->sequence->cache, call->arguments.length, call->table, &task->error);
}

attnd_status verb_sequence_reserve(struct call *call, attnd_error *error)
{
    TRY(call_get_matched_sequence(call, error));
    TRY(expect_range("length", call->arguments.length, 0, LIMIT_LENGTH, error));

    const int64_t entries = DIV_UP(call->arguments.length, PAGE_ROWS) * call->sequence->wire.shape.layers;
    TRY(expect_within_limit("length", "its count of pages", entries, LIMIT_TABLE_ENTRIES, error));
    if (call->arguments.buffer)
        TRY(call_get_bytes(call, (uint64_t)entries * sizeof(attnd_page), &call->table, error));
    return call_post_in_turn(call, run_reserve);
}

static attnd_status run_seal(struct task *task)
{
    struct call *call = call_of(task);
    struct kv_cache *cache = &call->sequence->cache;

    TRY(prompt_hash(&call->prompt, &cache->model->root, step_end_ns(call)));
    return kv_reservation_seal(cache, call->arguments.length, &call->prompt, &task->error);
}

attnd_status verb_sequence_seal(struct call *call, attnd_error *error)
{
    TRY(call_get_matched_sequence(call, error));
    TRY(expect_range("length", call->arguments.length, 0, LIMIT_LENGTH, error));
    TRY(call_get_prompt(call, call->arguments.length, error));
    return call_post_in_turn(call, run_seal);
}

static attnd_status run_transfer(struct task *task)
{
    struct call *call = call_of(task);
    struct page_transfer *transfer = &call->transfer;
    const struct kv_cache *cache = &call->sequence->cache;

    TRY(page_transfer_check(transfer, cache, &task->error));
    TRY(buffer_pin(call->buffer, cache->pages.device,
                   transfer->count * cache->layer_count * cache->pages.bytes, &transfer->pinned,
                   &task->error));
    return page_transfer_step(transfer, cache, step_end_ns(call), &task->error);
}

attnd_status verb_sequence_transfer(struct call *call, attnd_error *error)
{
    const enum copy_direction direction = call->verb == VERB_SEQUENCE_READ ? COPY_TO_HOST : COPY_TO_DEVICE;
    const struct arguments *arguments = &call->arguments;

    TRY(call_get_matched_sequence(call, error));

    const struct kv_cache *cache = &call->sequence->cache;
    TRY(expect_range("first", arguments->first, 0, LIMIT_LENGTH / PAGE_ROWS, error));
    TRY(expect_range("count", arguments->count, 0, LIMIT_TABLE_ENTRIES / cache->layer_count, error));
    call->transfer = (struct page_transfer){
        .direction = direction, .first = (size_t)arguments->first, .count = (size_t)arguments->count};
    TRY(call_get_bytes(call, call->transfer.count * cache->layer_count * cache->pages.bytes,
                       &call->transfer.host, error));
    return call_post_in_turn(call, run_transfer);
}

static attnd_status run_slab_open(struct task *task)
{
    struct call *call = call_of(task);
    struct open_slab *open = &CONTAINER_OF(call->made, struct slab_lease, object)->open;

    TRY(slab_open(&call->sequence->cache.pages, call->arguments.slab, open, &task->error));
    call->results.bytes = open->bytes;
    call->results.device = call->worker->device->index;
    return ATTND_OK;
}

attnd_status verb_slab_open(struct call *call, attnd_error *error)
{
    struct slab_lease *lease;

    TRY(call_get_matched_sequence(call, error));

    const struct page_kind *pages = &call->sequence->cache.pages;
    if (!pages->device->info.export_granule)
        return error_set(error, ATTND_UNSUPPORTED,
                         "slab_open: %s exports no memory, as on Windows, on WSL2, before ROCm 6.2, on 6.4.0 "
                         "and 6.4.1, or with "
                         "--export=no; copy the pages with sequence_read and sequence_write",
                         pages->device->info.name);
    if (!peer_is_watched(call->peer))
        return error_set(error, ATTND_UNSUPPORTED,
                         "slab_open: the daemon cannot see when this process ends; copy the pages with "
                         "sequence_read and sequence_write");
    TRY(slab_lease_new(&call->peer->server->engine->objects, pages, &lease, error));
    call_set_made(call, HANDLE_SLAB, &lease->object);
    return call_post_in_turn(call, run_slab_open);
}

static void finish_drop(struct tier_job *job)
{
    struct call *call = CONTAINER_OF(job, struct call, drop);

    call->task.error = job->job.error;
    worker_finish(call->worker, &call->task);
}

/* Each worker has the disk drop too, so that this follows its own saves and precedes its own loads. */
static attnd_status run_drop(struct task *task)
{
    struct call *call = call_of(task);
    const struct arguments *arguments = &call->arguments;
    const struct account *account = call->peer->user->account;
    struct prefix_cache *prefixes = &call->worker->prefixes;

    prefix_cache_drop(prefixes, account, arguments->has_digest ? arguments->digest : NULL);
    if (!prefixes->disk_tier)
        return ATTND_OK;
    call->drop.job = (struct disk_job){
        .kind = DISK_DROP, .entry.id.uid = account->uid, .any_digest = !arguments->has_digest};
    memcpy(call->drop.job.entry.id.digest, arguments->digest, sizeof arguments->digest);
    disk_tier_submit(prefixes->disk_tier, &call->drop, finish_drop);
    return ATTND_PENDING;
}

attnd_status verb_cache_drop(struct call *call, attnd_error *error)
{
    (void)error;
    return call_post_to_all(call, run_drop);
}
