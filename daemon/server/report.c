#include "daemon/server/report.h"

#include "base/cleanup.h"
#include "base/hex.h"
#include "daemon/engine/buffer.h"
#include "driver/tdr.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define USAGE_ENTRIES 5

/* Starts a map that describes a device, and has `more` entries to come. */
static void put_device(struct wire_writer *writer, const struct worker *worker, unsigned more)
{
    const struct device_info *info = &worker->device->info;
    attnd_device device = {.shares_host_memory = info->shares_host_memory,
                           .memory_bytes = info->memory_bytes};

    memcpy(device.name, info->name, sizeof device.name);
    memcpy(device.model, info->model, sizeof device.model);
    memcpy(device.arch, info->arch, sizeof device.arch);
    memcpy(device.pci_address, info->pci_address, sizeof device.pci_address);
    codec_put(writer, &device_fields, VERB_HELLO, &device, more);
}

static void put_features(struct wire_writer *writer, const struct server *server)
{
    const struct engine *engine = server->engine;
    static const char *const features[] = {"forward", "backward",  "merge",   "dropout_mask", "append",
                                           "copy",    "sequences", "prepare", "inspect",      "prefixes"};
    bool imports = false, exports = false;

    for (unsigned i = 0; i < engine->worker_count; i++) {
        imports |= !server->is_wddm && engine->workers[i]->device->ops->import != NULL;
        exports |= engine->workers[i]->device->info.export_granule > 0;
    }
    wire_put_array(writer, ARRAY_SIZE(features) + imports + exports);
    for (size_t i = 0; i < ARRAY_SIZE(features); i++)
        wire_put_string(writer, features[i]);
    if (imports)
        wire_put_string(writer, "import");
    if (exports)
        wire_put_string(writer, "slabs");
}

static void put_limits(struct wire_writer *writer, const struct peer *peer, unsigned device)
{
    const struct account *account = peer->user->account;
    const struct {
        const char *name;
        uint64_t value;
    } fixed[] = {
        {"packet_bytes", LIMIT_PACKET_BYTES},
        {"nesting", LIMIT_NESTING},
        {"name_bytes", LIMIT_NAME_BYTES},
        {"rank", ATTND_MAX_RANK},
        {"head_dim", LIMIT_HEAD_DIM},
        {"length", LIMIT_LENGTH},
        {"position", LIMIT_POSITION},
        {"sequences", LIMIT_SEQUENCES},
        {"layers", LIMIT_LAYERS},
        {"kv_heads", LIMIT_KV_HEADS},
        {"table_entries", LIMIT_TABLE_ENTRIES},
        {"devices", LIMIT_DEVICES},
        {"gpu_tile_ms", tdr_tile_limit_ms(peer->server->is_wddm)},
        {"gpu_tiles", LIMIT_GPU_TILES},
    };

    wire_put_map(writer, ARRAY_SIZE(fixed) + RESOURCE_COUNT);
    for (size_t i = 0; i < ARRAY_SIZE(fixed); i++)
        wire_put_u64_entry(writer, fixed[i].name, fixed[i].value);
    for (unsigned resource = 0; resource < RESOURCE_COUNT; resource++) {
        unsigned slot = resource + (resource == RESOURCE_DEVICE_BYTES ? device : 0);

        wire_put_u64_entry(writer, resource_names[resource], account_limit(account, slot));
    }
}

void report_hello(struct wire_writer *writer, const struct peer *peer, const struct results *results)
{
    const struct engine *engine = peer->server->engine;

    wire_put_map(writer, 6);
    wire_put_u64_entry(writer, "version", PROTOCOL_VERSION);
    wire_put_string_entry(writer, "release", ATTND_VERSION);
    wire_put_u64_entry(writer, "device", results->device);
    wire_put_string(writer, "devices");
    wire_put_array(writer, engine->worker_count);
    for (unsigned i = 0; i < engine->worker_count; i++)
        put_device(writer, engine->workers[i], 0);
    wire_put_string(writer, "features");
    put_features(writer, peer->server);
    wire_put_string(writer, "limits");
    put_limits(writer, peer, results->device);
}

static void put_usage(struct wire_writer *writer, const struct usage *usage)
{
    wire_put_u64_entry(writer, "requests", counter_get(&usage->requests));
    wire_put_u64_entry(writer, "failed", counter_get(&usage->failed));
    wire_put_u64_entry(writer, "in_flight", counter_get(&usage->in_flight));
    wire_put_u64_entry(writer, "device_ns", counter_get(&usage->device_ns));
    wire_put_u64_entry(writer, "latency_ns", counter_get(&usage->latency_ns));
}

static void usage_add(struct usage *sum, const struct usage *usage)
{
    usage_add_ended(sum, usage);
    counter_add(&sum->in_flight, counter_get(&usage->in_flight));
}

static void put_device_status(struct wire_writer *writer, const struct engine *engine,
                              const struct worker *worker)
{
    put_device(writer, worker, USAGE_ENTRIES + 4);
    put_usage(writer, &worker->usage.ops);
    wire_put_u64_entry(writer, "used_bytes",
                       counter_get(&engine->total.used[RESOURCE_DEVICE_BYTES + worker->device->index]));
    wire_put_u64_entry(writer, "launches", counter_get(&worker->usage.launches));
    wire_put_string(writer, "latency_bounds_ns");
    wire_put_array(writer, LATENCY_BUCKETS - 1);
    for (unsigned i = 0; i < LATENCY_BUCKETS - 1; i++)
        wire_put_u64(writer, LATENCY_FIRST_NS << i);
    wire_put_string(writer, "latency_counts");
    wire_put_array(writer, LATENCY_BUCKETS);
    for (unsigned i = 0; i < LATENCY_BUCKETS; i++)
        wire_put_u64(writer, counter_get(&worker->usage.latencies[i]));
}

static void put_user(struct wire_writer *writer, const struct account *account)
{
    struct usage usage = {0};
    uint64_t held[RESOURCE_COUNT] = {0};

    for (unsigned device = 0; device < LIMIT_DEVICES; device++)
        usage_add(&usage, &account->shares[device].usage);
    for (unsigned slot = 0; slot < RESOURCE_SLOTS; slot++)
        held[MIN(slot, RESOURCE_DEVICE_BYTES)] += counter_get(&account->used[slot]);

    wire_put_map(writer, 3 + USAGE_ENTRIES);
    wire_put_u64_entry(writer, "uid", account->uid);
    wire_put_u64_entry(writer, "weight", counter_get(&account->weight));
    put_usage(writer, &usage);
    wire_put_string(writer, "held");
    wire_put_map(writer, RESOURCE_COUNT);
    for (unsigned resource = 0; resource < RESOURCE_COUNT; resource++)
        wire_put_u64_entry(writer, resource_names[resource], held[resource]);
}

static void put_label(struct wire_writer *writer, const struct client_label *label, const char *name)
{
    wire_put_u64_entry(writer, "client", label->id);
    wire_put_u64_entry(writer, "pid", (uint64_t)label->pid);
    wire_put_u64_entry(writer, "uid", label->uid);
    wire_put_string_entry(writer, "name", name);
}

static void put_client(struct wire_writer *writer, const struct peer *peer)
{
    uint64_t host_bytes = 0, device_bytes = 0, cache_bytes = 0;
    struct usage usage = {0};

    usage_add_ended(&usage, &peer->past_usage);
    for (size_t i = 0; i < peer->handles.count; i++) {
        const struct handle *handle = &peer->handles.list[i];

        if (handle->kind == HANDLE_QUEUE) {
            usage_add(&usage, &CONTAINER_OF(handle->object, struct queue, object)->usage);
        } else if (handle->kind == HANDLE_BUFFER) {
            const attnd_buffer *buffer = &CONTAINER_OF(handle->object, struct buffer, object)->wire;

            *(buffer->kind == BUFFER_HOST ? &host_bytes : &device_bytes) += buffer->bytes;
        } else if (handle->kind == HANDLE_SEQUENCE) {
            const struct sequence *sequence = CONTAINER_OF(handle->object, struct sequence, object);

            cache_bytes += counter_get(&sequence->cache.pages_held) * sequence->cache.layout.bytes;
        }
    }
    wire_put_map(writer, 7 + USAGE_ENTRIES);
    put_label(writer, &peer->label, peer->name);
    put_usage(writer, &usage);
    wire_put_u64_entry(writer, "host_bytes", host_bytes);
    wire_put_u64_entry(writer, "device_bytes", device_bytes);
    wire_put_u64_entry(writer, "cache_bytes", cache_bytes);
}

static bool peer_may_see(const struct peer *peer, os_user uid)
{
    return peer->user->sees_all || uid == peer->label.uid;
}

static bool peer_is_listed(const struct peer *peer, const struct peer *reader)
{
    return peer->first_queue && peer_may_see(reader, peer->label.uid);
}

static void put_digest_entry(struct wire_writer *writer, const char *key, const uint8_t digest[SHA256_BYTES])
{
    char hex[2 * SHA256_BYTES + 1];

    wire_put_string_entry(writer, key, hex_encode(digest, SHA256_BYTES, hex));
}

static void put_model(struct wire_writer *writer, const struct prefix_model *model)
{
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {
        {"uid", model->uid},
        {"block_bytes", prefix_model_block_bytes(model)},
        {"used_tokens", counter_get(&model->held_blocks) * PAGE_ROWS},
        {"device_tokens", counter_get(&model->block_counts[TIER_DEVICE]) * PAGE_ROWS},
        {"host_tokens", counter_get(&model->block_counts[TIER_HOST]) * PAGE_ROWS},
        {"lookups", counter_get(&model->lookups)},
        {"hits", counter_get(&model->hits)},
        {"asked_tokens", counter_get(&model->asked_tokens)},
        {"hit_device_tokens", counter_get(&model->hit_tokens[TIER_DEVICE])},
        {"hit_host_tokens", counter_get(&model->hit_tokens[TIER_HOST])},
        {"hit_disk_tokens", counter_get(&model->hit_disk_tokens)},
    };

    wire_put_map(writer, 4 + ARRAY_SIZE(numbers));
    wire_put_string_entry(writer, "name", model->name);
    wire_put_string_entry(writer, "device", model->pages.device->info.name);
    put_digest_entry(writer, "digest", model->digest);
    put_digest_entry(writer, "root", model->root.bytes);
    for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
        wire_put_u64_entry(writer, numbers[i].name, numbers[i].value);
}

/* A worker holds its lock only to link or unlink one model. */
static void put_prefixes(struct wire_writer *writer, const struct peer *peer)
{
    const struct engine *engine = peer->server->engine;
    size_t count = 0;

    for (unsigned i = 0; i < engine->worker_count; i++) {
        pthread_mutex_lock(&engine->workers[i]->prefixes.lock);
        list_for_each (struct prefix_model, model, &engine->workers[i]->prefixes.models, cache_link)
            count += peer_may_see(peer, model->uid);
    }
    wire_put_array(writer, count);
    for (unsigned i = 0; i < engine->worker_count; i++) {
        list_for_each (struct prefix_model, model, &engine->workers[i]->prefixes.models, cache_link)
            if (peer_may_see(peer, model->uid))
                put_model(writer, model);
        pthread_mutex_unlock(&engine->workers[i]->prefixes.lock);
    }
}

static void put_stored_model(struct wire_writer *writer, const struct stored_model *model)
{
    wire_put_map(writer, 6);
    wire_put_string_entry(writer, "name", model->name);
    put_digest_entry(writer, "digest", model->digest);
    put_digest_entry(writer, "root", model->root);
    wire_put_u64_entry(writer, "uid", model->uid);
    wire_put_u64_entry(writer, "disk_tokens", model->entries * PAGE_ROWS);
    wire_put_u64_entry(writer, "disk_bytes", model->bytes);
}

/* Puts two entries. The workers' counts are read first, so that with nothing pending the rest is up to date.
 */
static void put_disk(struct wire_writer *writer, const struct peer *peer)
{
    const struct engine *engine = peer->server->engine;
    uint64_t pending = 0, used_bytes = 0;
    struct disk_report disk;
    size_t count = 0;

    for (unsigned i = 0; i < engine->worker_count; i++)
        pending += counter_get(&engine->workers[i]->prefixes.disk_work);
    disk_report(engine->disk, &disk);
    for (size_t i = 0; i < disk.model_count; i++)
        if (peer_may_see(peer, disk.models[i].uid))
            disk.models[count++] = disk.models[i];
    wire_put_string(writer, "stored_prefixes");
    wire_put_array(writer, count);
    for (size_t i = 0; i < count; i++) {
        put_stored_model(writer, &disk.models[i]);
        used_bytes += disk.models[i].bytes;
    }
    free(disk.models);
    wire_put_string(writer, "disk");
    wire_put_map(writer, 4);
    wire_put_u64_entry(writer, "used_bytes", used_bytes);
    wire_put_u64_entry(writer, "limit_bytes", disk.limit_bytes);
    wire_put_u64_entry(writer, "pending", MAX(pending, disk.pending));
    wire_put_u64_entry(writer, "failures", disk.failures);
}

void report_status(struct wire_writer *writer, const struct peer *peer)
{
    const struct server *server = peer->server;
    size_t users = 0, clients = 0;

    list_for_each (struct user, user, &server->users, link)
        users++;
    list_for_each (struct peer, other, &server->peers, link)
        clients += peer_is_listed(other, peer);

    wire_put_map(writer, server->engine->disk ? 10 : 8);
    wire_put_string_entry(writer, "release", ATTND_VERSION);
    wire_put_u64_entry(writer, "uid", peer->label.uid);
    wire_put_u64_entry(writer, "pid", (uint64_t)process_id());
    wire_put_u64_entry(writer, "uptime_ns", clock_ns() - server->started_ns);
    wire_put_string(writer, "devices");
    wire_put_array(writer, server->engine->worker_count);
    for (unsigned i = 0; i < server->engine->worker_count; i++)
        put_device_status(writer, server->engine, server->engine->workers[i]);
    wire_put_string(writer, "users");
    wire_put_array(writer, users);
    list_for_each (struct user, user, &server->users, link)
        put_user(writer, user->account);
    wire_put_string(writer, "clients");
    wire_put_array(writer, clients);
    list_for_each (struct peer, other, &server->peers, link)
        if (peer_is_listed(other, peer))
            put_client(writer, other);
    wire_put_string(writer, "prefixes");
    put_prefixes(writer, peer);
    if (server->engine->disk)
        put_disk(writer, peer);
}

static void put_events(struct wire_writer *writer, const struct peer *peer, const struct trace_event *events,
                       size_t count)
{
    size_t visible = 0;

    for (size_t i = 0; i < count; i++)
        visible += peer_may_see(peer, events[i].client.uid);
    wire_put_array(writer, visible);
    for (const struct trace_event *event = events; event < events + count; event++) {
        if (!peer_may_see(peer, event->client.uid))
            continue;
        wire_put_map(writer, 13);
        put_label(writer, &event->client, event->client.name);
        wire_put_string_entry(writer, "verb", verb_names[event->kind]);
        wire_put_string_entry(writer, "status", status_name(event->status));
        wire_put_u64_entry(writer, "batch", event->batch);
        wire_put_u64_entry(writer, "arrived_ns", event->arrived_ns);
        wire_put_u64_entry(writer, "started_ns", event->started_ns);
        wire_put_u64_entry(writer, "ended_ns", event->ended_ns);
        wire_put_u64_entry(writer, "device_ns", event->device_ns);
        wire_put_u64_entry(writer, "copy_in_ns", event->copy_in_ns);
        wire_put_u64_entry(writer, "copy_out_ns", event->copy_out_ns);
    }
}

attnd_status report_trace(struct wire_writer *writer, const struct peer *peer, attnd_error *error)
{
    const struct engine *engine = peer->server->engine;
    AUTO_FREE struct trace_event *events = malloc(TRACE_EVENTS * sizeof *events);

    if (!events)
        return error_no_memory(error);
    wire_put_map(writer, 2);
    wire_put_u64_entry(writer, "now_ns", clock_ns());
    wire_put_string(writer, "devices");
    wire_put_array(writer, engine->worker_count);
    for (unsigned i = 0; i < engine->worker_count; i++) {
        wire_put_map(writer, 2);
        wire_put_string_entry(writer, "name", engine->workers[i]->device->info.name);
        wire_put_string(writer, "events");
        put_events(writer, peer, events, trace_read(&engine->workers[i]->usage.trace, events));
    }
    return ATTND_OK;
}
