/* A client that misuses its memory or its descriptors costs the daemon and the other clients nothing. */
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/macros.h"
#include "os/handle.h"
#include "os/shm.h"
#include "proto/wire/lane.h"
#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

static struct supervisor supervisor;
static attnd_client *client;
static struct raw raw;

static void start(const char *const arguments[])
{
    supervisor_start(&supervisor, arguments);
    client = daemon_connect(&supervisor.daemon);
    raw_connect(&raw, supervisor.daemon.socket);
}

static void finish(void)
{
    scenario_complete(supervisor.daemon.socket);
    attnd_disconnect(client);
    raw_close(&raw);
    supervisor_finish(&supervisor);
}

static attnd_status share(int fd, attnd_error *error)
{
    raw.fd = fd;
    return raw_call(&raw, error, "buffer_share", "{}");
}

START_TEST(memory_that_could_fault_is_not_mapped)
{
    AUTO_CLOSE int huge = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_HUGETLB);
    AUTO_CLOSE int file = open("/dev/shm", O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);

    start(NULL);
    ck_assert_int_eq(ftruncate(file, 4096), 0);
    ASSERT_FAILS(share(file, &error), ATTND_INVALID, "memfd");

    /* A kernel without huge pages has no such memfd to offer. */
    if (huge >= 0) {
        ck_assert(ftruncate(huge, GIB) == 0 && fcntl(huge, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
        ASSERT_FAILS(share(huge, &error), ATTND_INVALID, "drop MFD_HUGETLB");
    }
    finish();
}
END_TEST

START_TEST(holes_count_against_the_quota)
{
    attnd_buffer *buffer;

    start(ARGUMENTS("--user-host-bytes", "64M"));
    ASSERT_OK(attnd_buffer_new(client, 40 * MIB, &buffer, &error));
    ASSERT_FAILS(attnd_buffer_new(client, 40 * MIB, &buffer, &error), ATTND_QUOTA, "--user-host-bytes");
    finish();
}
END_TEST

/* Runs `meddle` over and over in a process of its own. */
static pid_t meddler_start(void (*meddle)(void *context, unsigned draw), void *context)
{
    pid_t pid = process_fork((uid_t)-1);

    if (pid > 0)
        return pid;
    for (unsigned seed = 1;;)
        meddle(context, (unsigned)rand_r(&seed));
}

static void meddler_stop(pid_t pid)
{
    ck_assert(kill(pid, SIGKILL) == 0 && daemon_wait(&(struct daemon){.pid = pid}) == 128 + SIGKILL);
}

static void punch_hole(void *context, unsigned draw)
{
    const attnd_tensor *tensor = &((const attnd_tensor *)context)[draw % 4];

    madvise(tensor->data, sample_bytes(tensor), MADV_REMOVE);
    usleep(100);
}

START_TEST(holes_may_be_punched_under_an_op)
{
    struct sample sample;

    start(NULL);
    sample_init(&sample, client, 8, 200);

    pid_t meddler = meddler_start(punch_hole, (attnd_tensor[]){sample.q, sample.k, sample.v, sample.out});
    for (unsigned i = 0; i < 20; i++)
        ASSERT_OK(attnd_run(client, &sample.op, NULL, &error));
    meddler_stop(meddler);
    finish();
}
END_TEST

/* Mostly a value that passes the check, so that there is a check to outrun. */
static void flip_entry(void *context, unsigned draw)
{
    volatile int32_t *entry = &((int32_t *)context)[draw % 2];

    *entry = draw & 2 ? INT32_MAX / 2 : INT32_MIN / 2;
    for (unsigned i = 0; i < 4; i++)
        *entry = 1;
}

static void run_until_both_outcomes(const attnd_op *op, const attnd_tensor *table)
{
    pid_t meddler = meddler_start(flip_entry, table->data);
    unsigned accepted = 0, refused = 0;

    while (accepted < 30 || refused < 3) {
        attnd_error error = ATTND_ERROR_INIT;
        attnd_status status = attnd_run(client, op, NULL, &error);

        ck_assert_msg(status == ATTND_OK || status == ATTND_INVALID, "%s", error.message);
        ++*(status == ATTND_OK ? &accepted : &refused);
    }
    meddler_stop(meddler);
}

START_TEST(tables_may_change_under_an_op)
{
    start(NULL);

    attnd_tensor q = sample_tensor(client, ATTND_BF16, 4, (int64_t[]){2, 1, 1, 64}),
                 out = sample_tensor(client, ATTND_BF16, 4, q.shape),
                 kv = sample_tensor(client, ATTND_BF16, 4, (int64_t[]){2, 16, 1, 64}),
                 rows = sample_tensor(client, ATTND_BF16, 3, (int64_t[]){2, 1, 64}),
                 packed_out = sample_tensor(client, ATTND_BF16, 3, rows.shape),
                 table = sample_tensor(client, ATTND_INT32, 1, (int64_t[]){2}),
                 pages = sample_tensor(client, ATTND_INT32, 2, (int64_t[]){2, 1});
    attnd_op cached = {sizeof cached, .q = &q, .k = &kv, .v = &kv, .out = &out, .k_lengths = &table};
    attnd_op packed = {
        sizeof packed,         .q = &rows, .k = &rows, .v = &rows, .out = &packed_out, .cu_seqlens_q = &table,
        .cu_seqlens_k = &table};

    run_until_both_outcomes(&packed, &table);
    run_until_both_outcomes(&cached, &table);
    memcpy(table.data, (int32_t[]){16, 16}, sample_bytes(&table));
    cached.block_table = &pages;
    run_until_both_outcomes(&cached, &pages);
    finish();
}
END_TEST

static void scribble_on_lane(void *context, unsigned draw)
{
    ((volatile uint32_t *)context)[draw % 2 ? 0 : draw / 2 % (sizeof(struct lane) / sizeof(uint32_t))] = draw;
    usleep(20);
}

START_TEST(a_lane_may_hold_anything)
{
#define TENSOR "{'buffer': %llu, 'offset': %d, 'dtype': 'fp16', 'shape': [8]}"
    AUTO_CLOSE int fd = -1;
    char *lane;

    start(NULL);
    ASSERT_OK(shm_new(4096, &fd, &error));
    ASSERT_OK(shm_map(fd, 4096, &lane, &error));
    ASSERT_OK(share(fd, &error));

    unsigned long long buffer = raw_result(&raw, "handle");
    ASSERT_OK(raw_call(&raw, &error, "prepare",
                       "{'verb': 'copy', 'buffer': %llu, 'op': {'src': " TENSOR ", 'dst': " TENSOR "}}",
                       buffer, buffer, 1024, buffer, 0));

    unsigned long long prepared = raw_result(&raw, "handle");
    pid_t meddler = meddler_start(scribble_on_lane, lane);
    while (status_number(client, "devices.0.requests") < 100)
        ASSERT_OK(raw_call(&raw, &error, "wake", "{'handle': %llu}", prepared));
    scenario_complete(supervisor.daemon.socket);
    ASSERT_OK(raw_call(&raw, &error, "free", "{'handle': %llu}", prepared));
    meddler_stop(meddler);
    finish();
}
END_TEST

/* Each client reads its new device buffer, fills it, and goes. */
START_TEST(device_memory_holds_nothing_of_an_earlier_client)
{
    static const char zeros[256 * KIB];

    start(NULL);
    for (unsigned i = 0; i < 6; i++) {
        attnd_client *owner = daemon_connect(&supervisor.daemon);
        int64_t count = (int64_t)(i < 3 ? sizeof zeros / 2 : 100) - i;
        attnd_tensor secret = sample_tensor(owner, ATTND_FP16, 1, &count), on_device = secret,
                     seen = sample_tensor(owner, ATTND_FP16, 1, &count);
        attnd_op read = {sizeof read, ATTND_COPY, .src = &on_device, .dst = &seen};
        attnd_op write = {sizeof write, ATTND_COPY, .src = &secret, .dst = &on_device};

        ASSERT_OK(attnd_tensor_alloc_device(owner, NULL, &on_device, &error));
        ASSERT_OK(attnd_run(owner, &read, NULL, &error));
        ck_assert(memcmp(seen.data, zeros, sample_bytes(&seen)) == 0);
        ASSERT_OK(attnd_run(owner, &write, NULL, &error));
        attnd_buffer_free(on_device.buffer);
        attnd_disconnect(owner);
    }
    finish();
}
END_TEST

/* A connection to our own listener, which never reads, so that the last close() of it waits for an hour. */
static int make_lingering_socket(void)
{
    static struct sockaddr_in address = {.sin_family = AF_INET};
    static char filler[64 * KIB];
    socklen_t size = sizeof address;

    if (!address.sin_port) {
        int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        ck_assert_int_ge(listener, 0);
        ck_assert(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 64) == 0 &&
                  getsockname(listener, (struct sockaddr *)&address, &size) == 0);
    }

    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ck_assert_int_ge(fd, 0);
    ck_assert_int_eq(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){4096}, sizeof(int)), 0);
    ck_assert_int_eq(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 3600}, sizeof(struct linger)),
                     0);
    ck_assert_int_eq(connect(fd, (struct sockaddr *)&address, size), 0);
    for (unsigned round = 0; round < 10; round++, usleep(1000))
        while (send(fd, filler, sizeof filler, MSG_DONTWAIT) > 0)
            continue;
    return fd;
}

/* The daemon is frozen meanwhile, so that its close is the last. */
static void send_lingering_socket(struct raw *sender, bool stays)
{
    int fd = make_lingering_socket();

    process_freeze(supervisor.daemon.pid);
    if (!stays)
        raw_open(sender, supervisor.daemon.socket);
    raw_send_bytes(sender, "", 0, &fd, 1);
    close(fd);
    if (!stays)
        raw_close(sender);
    ck_assert_int_eq(kill(supervisor.daemon.pid, SIGCONT), 0);
}

START_TEST(sockets_that_linger_hold_nobody_up)
{
    static struct raw passing;

    start(NULL);
    for (unsigned i = 0; i < 8; i++) {
        send_lingering_socket(&raw, true);
        ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, "packet");
        send_lingering_socket(&passing, false);
        ASSERT_OK(attnd_queue_sync(client, NULL, &error));
    }
    scenario_complete(supervisor.daemon.socket);

    /* Two connections are open, with two descriptors each. A descriptor whose close is under way has already
     * left the table. */
    ASSERT_EVENTUALLY(process_count_fds(supervisor.daemon.pid) <= supervisor.fds_at_rest + 4);
    attnd_disconnect(client);
    raw_close(&raw);
    daemon_stop(&supervisor.daemon);
}
END_TEST

int main(void)
{
    return harness_run(
        "trust", (const TTest *[]){memory_that_could_fault_is_not_mapped, holes_count_against_the_quota,
                                   holes_may_be_punched_under_an_op, tables_may_change_under_an_op,
                                   a_lane_may_hold_anything, device_memory_holds_nothing_of_an_earlier_client,
                                   sockets_that_linger_hold_nobody_up, NULL});
}
