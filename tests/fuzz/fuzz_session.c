/* Sessions of requests from several connections, against a live server and engine on the CPU. Every reply
 * must be well formed, and when the connections have gone nothing may be left.
 *
 * The input is a JSON array of steps. A step is [VERB, ARGUMENTS], a request that is not waited for, or one
 * of:
 *
 *   ["@peer", N]            later steps use that connection, which is opened if need be
 *   ["@close"]              closes it
 *   ["@wait"]               lets the daemon finish what it has, unless that takes long
 *   ["@write", [N, ...]]    puts int32 values at the start of the shared memory
 *
 * Every `buffer_share` shares that same memory. Handles count from 1, which goes to the first `hello`. */
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "daemon/server/peer.h"
#include "os/clock.h"
#include "os/handle.h"
#include "os/linux/address.h"
#include "os/shm.h"
#include "proto/wire/message.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/place.h"
#include "tests/support/json.h"

#define PEERS 3
#define SHARED_BYTES (64 * KIB)
#define GUARD_BYTES (64 * MIB)
#define WAIT_NS (20 * NS_PER_MS)

static struct engine engine;
static struct policy policy;
static struct server server;
static struct wire_parser parser;
static int shared_fd, sockets[PEERS], *current;
static char *shared;

/* The sanitizer does not know where a mapping ends, so the linker puts these two in place of the daemon's
 * own. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__typeof__(shm_map) __wrap_shm_map;
__typeof__(shm_unmap) __wrap_shm_unmap;

attnd_status __wrap_shm_map(int fd, uint64_t bytes, char **data, attnd_error *error)
{
    char *guarded = mmap(NULL, bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    (void)error;
    REQUIRE(guarded != MAP_FAILED);
    *data = mmap(guarded + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    REQUIRE(*data != MAP_FAILED);
    return ATTND_OK;
}

void __wrap_shm_unmap(char *data, uint64_t bytes)
{
    munmap(data - GUARD_BYTES, bytes + 2 * GUARD_BYTES);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

int LLVMFuzzerInitialize(int *argc, char ***argv) // NOLINT(readability-non-const-parameter): libFuzzer's
{
    static const char *const quotas[][2] = {
        {"device-bytes", "16M"}, {"host-bytes", "16M"}, {"handles", "24"}, {"requests", "16"}};

    (void)argc, (void)argv;
    policy_init(&policy);
    for (size_t i = 0; i < ARRAY_SIZE(quotas); i++)
        REQUIRE(policy_set(&policy, "user", quotas[i][0], quotas[i][1], NULL) == ATTND_OK);
    REQUIRE(engine_init(&engine, 60 * NS_PER_S, NULL) == ATTND_OK);
    REQUIRE(engine_add_device(&engine, BACKEND_CPU, 0, &(struct device_options){.cpu_threads = 1}, NULL) ==
            ATTND_OK);
    server = (struct server){.engine = &engine, .policy = &policy, .listener = place_listen()};
    REQUIRE(server_init(&server, NULL) == ATTND_OK && wire_parser_init(&parser, NULL) == ATTND_OK);
    REQUIRE(shm_new(SHARED_BYTES, &shared_fd, NULL) == ATTND_OK);
    return shm_map(shared_fd, SHARED_BYTES, &shared, NULL);
}

static void check_replies(int socket)
{
    static char packet[LIMIT_PACKET_BYTES];
    struct reply_message reply;
    msgpack_object message;
    size_t length;

    while (packet_receive(socket, packet, sizeof packet, &length, NULL) == PACKET_DONE) {
        REQUIRE(length <= sizeof packet && wire_parse(&parser, packet, length, &message, NULL) == ATTND_OK);
        REQUIRE(message_get_reply(&message, &reply, NULL) == ATTND_OK);
        REQUIRE(!reply.failure || message_get_failure(reply.failure, NULL) != ATTND_DEVICE);
    }
}

static void turn(void)
{
    uv_run(&server.loop, UV_RUN_NOWAIT);
    for (unsigned i = 0; i < PEERS; i++)
        if (sockets[i] >= 0)
            check_replies(sockets[i]);
}

static bool has_calls(void)
{
    list_for_each (struct peer, peer, &server.peers, link)
        if (!list_is_empty(&peer->calls))
            return true;
    return false;
}

static void wait_for_calls(void)
{
    for (uint64_t start = clock_ns(); has_calls() && clock_ns() - start < WAIT_NS; turn())
        sched_yield();
}

static void send_request(uint32_t id, const char *verb, json_t *arguments)
{
    static char packet[LIMIT_PACKET_BYTES];
    json_t *message = json_pack("[i, i, s, [O?]]", 0, id, verb, arguments);
    struct wire_writer writer;

    if (*current < 0) {
        struct sockaddr_un address = address_to_linux(&server.listener->address);

        *current = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        REQUIRE(*current >= 0);
        REQUIRE(connect(*current, (struct sockaddr *)&address, sizeof address) == 0);
        turn();
    }
    wire_writer_init(&writer, packet, sizeof packet);
    json_put(&writer, message);
    json_decref(message);
    packet_send(*current, packet, MIN(writer.length, sizeof packet),
                strcmp(verb, "buffer_share") == 0 ? shared_fd : -1);
    turn();
}

static void write_shared(const json_t *values)
{
    for (size_t i = 0; i < MIN(json_array_size(values), SHARED_BYTES / sizeof(int32_t)); i++)
        ((volatile int32_t *)(void *)shared)[i] = (int32_t)json_integer_value(json_array_get(values, i));
}

static void take_step(uint32_t id, const char *verb, json_t *arguments)
{
    if (strcmp(verb, "@peer") == 0)
        current = &sockets[(uint64_t)json_integer_value(arguments) % PEERS];
    else if (strcmp(verb, "@close") == 0)
        os_close(current);
    else if (strcmp(verb, "@wait") == 0)
        wait_for_calls();
    else if (strcmp(verb, "@write") == 0)
        write_shared(arguments);
    else
        send_request(id, verb, arguments);
}

static void evict_prefixes(void)
{
    counter_set(&engine.cache_limits.device_bytes, 0);
    counter_set(&engine.cache_limits.host_bytes, 0);
    mailbox_post_all(&engine.workers[0]->inbox, NULL);
}

static bool holds_anything(void)
{
    for (unsigned slot = 0; slot < RESOURCE_SLOTS; slot++)
        if (counter_get(&engine.total.used[slot]) > 0)
            return true;
    return engine.objects.count > 0 || !list_is_empty(&server.peers);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *steps = json_loadb((const char *)data, size, 0, NULL);

    memset(shared, 0, SHARED_BYTES);
    memset(sockets, -1, sizeof sockets);
    current = sockets;
    server_apply_policy(&server);
    engine.objects.last_id = 0;
    for (uint32_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i);
        const char *verb = json_string_value(json_array_get(step, 0));

        if (verb)
            take_step(i + 1, verb, json_array_get(step, 1));
    }
    json_decref(steps);
    wait_for_calls();

    /* A leak shows as a timeout. */
    for (unsigned i = 0; i < PEERS; i++)
        os_close(&sockets[i]);
    evict_prefixes();
    for (; holds_anything(); turn())
        sched_yield();
    return 0;
}
