/* libattnd as a program meets it: structs of other ages, threads, event loops, fork and a daemon that
 * restarts. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/macros.h"
#include "os/shm.h"
#include "reference/element.h"
#include "tests/support/sample.h"

static struct daemon server;
static attnd_client *client;
static struct sample sample;
static unsigned own_fds;

static void start(void)
{
    own_fds = process_count_fds(getpid());
    daemon_start(&server, NULL);
    client = daemon_connect(&server);
    sample_init(&sample, client, 7, 19);
}

static void finish(void)
{
    attnd_disconnect(client);
    daemon_stop(&server);
    ck_assert_uint_eq(process_count_fds(getpid()), own_fds);
}

START_TEST(with_no_daemon_the_message_says_what_to_do)
{
    char path[108];

    setenv("ATTND_SOCKET", "/nonexistent/attnd.sock", 1);
    ASSERT_FAILS(attnd_connect(NULL, &client, &error), ATTND_NO_DAEMON, "/nonexistent/attnd.sock; run attnd");
    ck_assert_ptr_null(client);

    daemon_start(&server, NULL);
    unsetenv("ATTND_SOCKET");
    setenv("XDG_RUNTIME_DIR", server.folder, 1);
    ASSERT_OK(attnd_socket_path(path, sizeof path, &error));
    ck_assert_str_eq(path, "/run/attnd/attnd.sock");
    ck_assert(chdir(server.folder) == 0 && mkdir("attnd", 0700) == 0 &&
              link("attnd.sock", "attnd/attnd.sock") == 0);
    ASSERT_OK(attnd_connect(NULL, &client, &error));
    attnd_disconnect(client);
    daemon_stop(&server);
}
END_TEST

START_TEST(the_daemon_describes_itself)
{
    attnd_device device = {.size = sizeof device};
    uint64_t limit;

    start();
    ASSERT_OK(attnd_get_device(client, 0, &device, &error));
    ck_assert(strcmp(device.name, "cpu") == 0 && device.shares_host_memory);
    ASSERT_FAILS(attnd_get_device(client, 1, &device, &error), ATTND_NOT_FOUND, "index");
    ASSERT_OK(attnd_get_limit(client, "head_dim", &limit, &error));
    ck_assert_uint_eq(limit, 576);
    ASSERT_FAILS(attnd_get_limit(client, "speed", &limit, &error), ATTND_NOT_FOUND, "speed");
    ck_assert(attnd_has_feature(client, "backward") && !attnd_has_feature(client, "import"));
    finish();
}
END_TEST

START_TEST(structs_of_a_later_release_work_until_they_use_more)
{
    struct {
        attnd_op op;
        uint64_t later;
    } newer = {0};
    struct {
        attnd_result result;
        uint64_t later;
    } answer = {{.size = sizeof answer}, 7};

    start();
    newer.op = sample.op;
    newer.op.size = sizeof newer;
    ASSERT_OK(attnd_run(client, &newer.op, &answer.result, &error));
    ck_assert(answer.result.batch == 1 && answer.result.size == sizeof answer && answer.later == 0);
    newer.later = 1;
    ASSERT_FAILS(attnd_run(client, &newer.op, NULL, &error), ATTND_UNSUPPORTED, "op: sets a field");
    sample.k.size = 0;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID, "k: size is 0");
    finish();
}
END_TEST

static attnd_tensor described(attnd_dtype dtype, uint32_t rank, int64_t a, int64_t b, int64_t c, int64_t d)
{
    return attnd_tensor_dense(dtype, rank, (int64_t[]){a, b, c, d});
}

/* attnd_check() needs no memory, so each case only describes the tensor that is wrong. */
START_TEST(shapes_that_disagree_name_the_field)
{
#define FIELD(name) offsetof(attnd_op, name)
    const struct {
        size_t field;
        attnd_tensor tensor;
        const char *text;
    } cases[] = {
        {FIELD(k), described(ATTND_BF16, 4, 1, 19, 2, 32), "k: head dim is 32 but q's is 64"},
        {FIELD(v), described(ATTND_BF16, 4, 1, 20, 2, 64), "v: length is 20 but k's is 19"},
        {FIELD(v), described(ATTND_FP16, 4, 1, 19, 2, 64), "v: dtype is fp16 but k's is bf16"},
        {FIELD(q), described(ATTND_BF16, 4, 2, 7, 4, 64), "k: batch is 1 but q's is 2"},
        {FIELD(q), described(ATTND_BF16, 4, 1, 7, 3, 64), "q: has 3 heads, which is no multiple of k's 2"},
        {FIELD(q), described(ATTND_BF16, 3, 7, 4, 64, 0), "q: has 3 axes but must have 4"},
        {FIELD(q), described(ATTND_INT32, 4, 1, 7, 4, 64), "q: dtype is int32"},
        {FIELD(q), described(ATTND_BF16, 4, 1, 7, 4, 0), "q: head dim is 0"},
        {FIELD(out), described(ATTND_BF16, 4, 1, 7, 4, 63), "out: head dim is 63 but v's is 64"},
        {FIELD(lse), described(ATTND_FP32, 3, 1, 7, 4, 0), "lse: head count is 7 but q's is 4"},
        {FIELD(stats), described(ATTND_FP32, 4, 1, 4, 7, 3), "stats: the last axis is 3"},
        {FIELD(bias), described(ATTND_FP32, 2, 7, 18, 0, 0), "bias: the key axis is 18 but must be 19, or 1"},
        {FIELD(mask), described(ATTND_BF16, 2, 7, 19, 0, 0), "mask: dtype is bf16 but must be bool"},
        {FIELD(alibi), described(ATTND_FP32, 1, 2, 0, 0, 0), "alibi: head count is 2 but must be 4"},
        {FIELD(dq), described(ATTND_BF16, 4, 1, 7, 4, 64), "dq: forward does not take it"},
        {FIELD(k_new), described(ATTND_BF16, 4, 1, 1, 2, 64), "v_new: is missing"},
        {FIELD(block_table), described(ATTND_INT32, 2, 1, 1, 0, 0), "k_lengths: is missing"},
    };

    start();
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        attnd_op op = sample.op;

        *(const attnd_tensor **)(void *)((char *)&op + cases[i].field) = &cases[i].tensor;
        ASSERT_FAILS(attnd_check(client, &op, &error), ATTND_INVALID, cases[i].text);
    }
    sample.out.strides[1] = 0;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID,
                 "out: is written, but its strides");
    sample.out.strides[1] = 256;
    sample.q.shape[3] = sample.k.shape[3] = 577;
    ASSERT_FAILS(attnd_check(client, &sample.op, &error), ATTND_UNSUPPORTED,
                 "q: head dim is 577, and the limit is 576");
    ck_assert_uint_eq(status_number(client, "devices.0.launches"), 0);
    finish();
}
END_TEST

START_TEST(plain_memory_is_copied_and_its_gaps_are_left_alone)
{
    static uint16_t q[7][4][64], k[19][64], out[7][4][100];
    attnd_request *request;

    start();
    memcpy(q, sample.q.data, sizeof q);
    memcpy(k, sample.k.data, sizeof k);
    memset(out, 0xAB, sizeof out);
    sample.q.buffer = sample.k.buffer = sample.out.buffer = NULL;
    sample.q.data = q[6];
    sample.q.strides[1] *= -1;
    sample.k.data = k;
    memcpy(sample.k.strides, (int64_t[]){0, 64, 0, 1}, 4 * sizeof(int64_t));
    sample.out.data = out;
    memcpy(sample.out.strides, (int64_t[]){0, 400, 100, 1}, 4 * sizeof(int64_t));
    for (int round = 0; round < 2; round++) {
        sample.op.causal = round;
        ASSERT_OK(attnd_run(client, &sample.op, NULL, &error));
        sample_verify_op(&sample.op);
    }
    for (int row = 0; row < 7 * 4; row++)
        ck_assert(out[row / 4][row % 4][64] == 0xABAB && out[row / 4][row % 4][99] == 0xABAB);
    ASSERT_FAILS(attnd_submit(client, &sample.op, &request, &error), ATTND_INVALID, "q: has no buffer");
    finish();
}
END_TEST

/* Each copy reads what the one before it wrote, through a device buffer that is freed before any has ended.
 */
START_TEST(a_queue_keeps_its_order_and_its_buffers)
{
    enum {
        HOPS = 1000
    };
    static attnd_request *requests[HOPS];

    start();

    attnd_tensor all = attnd_tensor_dense(ATTND_INT64, 1, (int64_t[]){HOPS});
    ASSERT_OK(attnd_tensor_alloc_device(client, NULL, &all, &error));

    attnd_tensor start_value = sample_tensor(client, ATTND_INT64, 0, NULL),
                 end_value = sample_tensor(client, ATTND_INT64, 0, NULL);
    attnd_tensor src = start_value, dst = start_value;
    attnd_op copy = {sizeof copy, ATTND_COPY, .src = &src, .dst = &dst};
    element_set(&start_value, 0, 42);
    for (int hop = 0; hop < HOPS; hop++, src = dst) {
        dst.buffer = hop < HOPS - 1 ? all.buffer : end_value.buffer;
        dst.offset = hop < HOPS - 1 ? hop * sizeof(int64_t) : 0;
        ASSERT_OK(attnd_submit(client, &copy, &requests[hop], &error));
    }
    attnd_buffer_free(all.buffer);
    ASSERT_OK(attnd_queue_sync(client, NULL, &error));
    ck_assert_double_eq(element_get(&end_value, 0), 42);
    for (int hop = 0; hop < HOPS; hop++)
        ASSERT_OK(attnd_wait(requests[hop], 0, NULL, &error));
    ASSERT_EVENTUALLY(status_number(client, "devices.0.used_bytes") == 0);
    finish();
}
END_TEST

START_TEST(a_callers_memfd_is_shared)
{
    attnd_buffer *buffer;
    int fd;

    start();
    ASSERT_OK(shm_new(sample_bytes(&sample.out), &fd, &error));
    ASSERT_OK(attnd_buffer_from_memfd(client, fd, &buffer, &error));
    close(fd);
    sample.out.buffer = buffer;
    sample.out.data = attnd_buffer_data(buffer);
    sample_run(&sample, client);
    ASSERT_FAILS(attnd_buffer_from_memfd(client, STDERR_FILENO, &buffer, &error), ATTND_INVALID, "fd:");

    attnd_client *other = daemon_connect(&server);
    ASSERT_FAILS(attnd_run(other, &sample.op, NULL, &error), ATTND_NOT_FOUND,
                 "q: its handle belongs to another client");
    attnd_disconnect(other);
    finish();
}
END_TEST

static void *work_on_own_tensors(void *unused)
{
    for (int round = 0; round < 25; round++) {
        attnd_prepared *prepared;
        struct sample own;

        sample_init(&own, client, 1 + round, 30);
        sample_run(&own, client);
        own.op.causal = true;
        ASSERT_OK(attnd_prepare(client, &own.op, &prepared, &error));
        ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
        sample_verify_op(&own.op);
        attnd_prepared_free(prepared);
        sample_destroy(&own);
    }
    return unused;
}

START_TEST(threads_share_a_client)
{
    pthread_t threads[6];

    start();
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, work_on_own_tensors, NULL), 0);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_join(threads[i], NULL);
    finish();
}
END_TEST

START_TEST(the_descriptor_is_readable_while_a_request_waits_to_be_collected)
{
    struct pollfd poller = {.events = POLLIN};
    attnd_request *request;

    start();
    ASSERT_OK(attnd_poll_fd(client, &poller.fd, &error));
    for (int is_read_by_another_call = 0; is_read_by_another_call < 2; is_read_by_another_call++) {
        ck_assert_int_eq(poll(&poller, 1, 0), 0);
        ck_assert_ptr_null(attnd_finished(client));
        ASSERT_OK(attnd_submit(client, &sample.op, &request, &error));
        if (is_read_by_another_call)
            ASSERT_OK(attnd_queue_sync(client, NULL, &error));
        ck_assert_int_eq(poll(&poller, 1, -1), 1);
        ck_assert_ptr_eq(attnd_finished(client), request);
        ASSERT_OK(attnd_wait(request, 0, NULL, &error));
    }
    ck_assert_int_eq(poll(&poller, 1, 0), 0);
    finish();
}
END_TEST

START_TEST(a_child_cannot_disturb_its_parents_connection)
{
    start();

    pid_t child = process_fork((uid_t)-1);
    if (child == 0) {
        ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID, "before fork()");
        attnd_buffer_free(sample.q.buffer);
        attnd_disconnect(client);
        _exit(EXIT_SUCCESS);
    }
    process_join(child);
    sample_run(&sample, client);
    finish();
}
END_TEST

START_TEST(a_child_does_not_keep_its_parents_connection_open)
{
    start();

    pid_t child = process_fork((uid_t)-1);
    if (child == 0)
        _exit(pause());
    attnd_disconnect(client);
    client = daemon_connect(&server);
    ASSERT_EVENTUALLY(status_count(client, "clients") == 1);
    ck_assert_int_eq(kill(child, SIGKILL), 0);
    process_wait(child);
    finish();
}
END_TEST

START_TEST(tensors_that_would_be_misread_are_refused)
{
    start();
    sample.out = sample.q;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID,
                 "out: is written, but lies where q");
    sample.q.buffer = NULL;
    sample.q.offset = 128;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID,
                 "q: has an offset but no buffer");
    finish();
}
END_TEST

START_TEST(a_host_buffer_waits_for_room_in_the_next_daemon)
{
    attnd_buffer *filler;

    start();
    daemon_kill(&server);
    daemon_restart(&server, ARGUMENTS("--user-host-bytes=1M"));

    attnd_client *other = daemon_connect(&server);
    ASSERT_OK(attnd_buffer_new(other, MIB, &filler, &error));
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_QUOTA, "--user-host-bytes");
    attnd_disconnect(other);
    ASSERT_EVENTUALLY(attnd_run(client, &sample.op, NULL, NULL) == ATTND_OK);
    sample_verify_op(&sample.op);
    finish();
}
END_TEST

START_TEST(a_restart_keeps_host_buffers_and_says_what_was_lost)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, 8, 0};
    attnd_sequence *sequence;
    attnd_prepared *prepared;
    attnd_request *request;
    struct sample endless;

    start();

    attnd_tensor on_device = sample.k;
    ASSERT_OK(attnd_tensor_alloc_device(client, NULL, &on_device, &error));
    ASSERT_OK(attnd_sequence_new(client, NULL, &shape, &sequence, &error));
    ASSERT_OK(attnd_queue_new(client, "cpu", ATTND_INTERACTIVE, &sample.op.queue, &error));
    ASSERT_OK(attnd_prepare(client, &sample.op, &prepared, &error));
    sample_init_endless(&endless, client);
    ASSERT_OK(attnd_submit(client, &endless.op, &request, &error));
    daemon_kill(&server);
    ASSERT_FAILS(attnd_wait(request, -1, NULL, &error), ATTND_INTERRUPTED, "try it again");
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_NO_DAEMON, "no daemon");

    daemon_restart(&server, NULL);
    sample_run(&sample, client);
    ASSERT_FAILS(attnd_sequence_truncate(sequence, 0, &error), ATTND_LOST, "sequence: was lost");
    endless.op = sample.op;
    endless.op.k = &on_device;
    ASSERT_FAILS(attnd_run(client, &endless.op, NULL, &error), ATTND_LOST, "k: was lost");

    /* A daemon that died between calls costs no call at all. */
    for (int is_prepared = 0; is_prepared < 2; is_prepared++) {
        daemon_kill(&server);
        daemon_restart(&server, NULL);
        memset(sample.out.data, 0, sample_bytes(&sample.out));
        ASSERT_OK(is_prepared ? attnd_prepared_run(prepared, NULL, &error)
                              : attnd_run(client, &sample.op, NULL, &error));
        sample_verify_op(&sample.op);
    }
    finish();
}
END_TEST

int main(void)
{
    return harness_run(
        "library",
        (const TTest *[]){
            with_no_daemon_the_message_says_what_to_do, the_daemon_describes_itself,
            structs_of_a_later_release_work_until_they_use_more, shapes_that_disagree_name_the_field,
            plain_memory_is_copied_and_its_gaps_are_left_alone, a_queue_keeps_its_order_and_its_buffers,
            a_callers_memfd_is_shared, threads_share_a_client,
            the_descriptor_is_readable_while_a_request_waits_to_be_collected,
            a_child_cannot_disturb_its_parents_connection, a_child_does_not_keep_its_parents_connection_open,
            tensors_that_would_be_misread_are_refused, a_host_buffer_waits_for_room_in_the_next_daemon,
            a_restart_keeps_host_buffers_and_says_what_was_lost, NULL});
}
