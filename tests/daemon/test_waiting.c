/* libattnd beside a daemon that does not answer, and in a process that forks while its threads wait. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

#include "base/macros.h"
#include "os/linux/address.h"
#include "tests/support/sample.h"

#define FORKS 40

static const attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 2, 64, 0};

static struct daemon server;
static attnd_client *client;
static struct sample sample;
static atomic_bool is_patient = true;
static atomic_uint times_asked, threads_started;

static bool keep_waiting(void *context, uint64_t waited_ns)
{
    if (context != &server || waited_ns == 0)
        abort();
    times_asked++;
    return is_patient;
}

static attnd_status connect_to(const char *socket, attnd_client **made, attnd_error *error)
{
    attnd_options options = {
        .size = sizeof options, .socket = socket, .keep_waiting = keep_waiting, .context = &server};

    return attnd_connect(&options, made, error);
}

static void start(void)
{
    daemon_start(&server, NULL);
    ASSERT_OK(connect_to(server.socket, &client, &error));
    sample_init(&sample, client, 7, 19);
}

static void silence(void)
{
    process_freeze(server.pid);
    is_patient = false;
}

static void resume(void)
{
    is_patient = true;
    ck_assert_int_eq(kill(server.pid, SIGCONT), 0);
}

static void finish(void)
{
    sample_run(&sample, client);
    attnd_disconnect(client);
    daemon_stop(&server);
}

#define ASSERT_GIVES_UP(call) ASSERT_FAILS(call, ATTND_CANCELLED, "no answer from the daemon")

START_TEST(every_call_can_be_given_up_and_leaves_nothing_behind)
{
    attnd_sequence *sequence, *never;
    attnd_prepared *prepared;
    attnd_request *request;
    attnd_buffer *buffer;
    attnd_client *other;
    attnd_queue *queue;
    int64_t length;

    start();
    ASSERT_OK(attnd_sequence_new(client, NULL, &shape, &sequence, &error));
    ASSERT_OK(attnd_prepare(client, &sample.op, &prepared, &error));

    uint64_t handles = status_number(client, "users.0.held.handles");
    ASSERT_OK(attnd_buffer_new(client, 1, &buffer, &error));
    silence();
    ASSERT_GIVES_UP(connect_to(server.socket, &other, &error));
    ASSERT_GIVES_UP(attnd_prepared_run(prepared, NULL, &error));
    ASSERT_GIVES_UP(attnd_prepared_run(prepared, NULL, &error));
    ASSERT_GIVES_UP(attnd_run(client, &sample.op, NULL, &error));
    ASSERT_GIVES_UP(attnd_queue_sync(client, NULL, &error));
    ASSERT_GIVES_UP(attnd_queue_new(client, NULL, ATTND_BULK, &queue, &error));
    ASSERT_GIVES_UP(attnd_sequence_fork(sequence, &never, &error));
    ASSERT_GIVES_UP(attnd_sequence_length(sequence, 0, &length, &error));
    ASSERT_OK(attnd_submit(client, &sample.op, &request, &error));
    ASSERT_FAILS(attnd_wait(request, -1, NULL, &error), ATTND_PENDING, "not ended");

    is_patient = true;
    attnd_abandon(request);
    attnd_buffer_free(buffer);
    is_patient = false;
    ASSERT_GIVES_UP(attnd_buffer_new(client, 1, &buffer, &error));

    resume();
    ASSERT_OK(attnd_sequence_length(sequence, 0, &length, &error));
    memset(sample.out.data, 0, sample_bytes(&sample.out));
    ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
    sample_verify_op(&sample.op);
    ASSERT_EVENTUALLY(status_number(client, "users.0.held.handles") == handles);
    finish();
}
END_TEST

START_TEST(an_op_that_is_given_up_is_cancelled)
{
    struct sample endless;

    start();
    sample_init_endless(&endless, client);
    is_patient = false;
    ASSERT_GIVES_UP(attnd_run(client, &endless.op, NULL, &error));
    is_patient = true;
    finish();
}
END_TEST

START_TEST(a_full_socket_can_be_given_up)
{
    attnd_request *request;
    attnd_status status;

    start();
    silence();
    while ((status = attnd_submit(client, &sample.op, &request, NULL)) == ATTND_OK)
        attnd_abandon(request);
    ck_assert_int_eq(status, ATTND_CANCELLED);
    resume();
    finish();
}
END_TEST

START_TEST(a_full_backlog_can_be_given_up)
{
    AUTO_CLOSE int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    struct socket_address own;

    daemon_make_folder(&server);
    ASSERT_OK(socket_address_init(&own, server.socket, &error));

    struct sockaddr_un address = address_to_linux(&own);
    ck_assert(listener >= 0 && bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
              listen(listener, 0) == 0);
    is_patient = false;
    for (int i = 0; i < 3; i++)
        ASSERT_GIVES_UP(connect_to(server.socket, &client, &error));
    daemon_remove_folder(&server);
}
END_TEST

static void *sync_queue(void *status)
{
    *(attnd_status *)status = attnd_queue_sync(client, NULL, NULL);
    return NULL;
}

/* One thread connects, and the others wait for it. */
START_TEST(reconnecting_can_be_given_up)
{
    attnd_status statuses[3];
    pthread_t threads[3];

    start();
    daemon_kill(&server);
    daemon_restart(&server, NULL);
    process_freeze(server.pid);
    ck_assert_ptr_null(attnd_finished(client));
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, sync_queue, &statuses[i]), 0);
    times_asked = 0;
    ASSERT_EVENTUALLY(times_asked >= 6);
    is_patient = false;
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
        pthread_join(threads[i], NULL);
        ck_assert_int_eq(statuses[i], ATTND_CANCELLED);
    }
    resume();
    finish();
}
END_TEST

/* It allocates nothing, because a sanitizer's allocator could stay locked in the child. */
static void *sync_until(void *is_ending)
{
    for (threads_started++; !atomic_load((atomic_bool *)is_ending);)
        if (attnd_queue_sync(client, NULL, NULL) != ATTND_OK)
            abort();
    return NULL;
}

__attribute__((unused)) static void *overwrite_stack(void *unused)
{
    volatile char stack[64 * KIB];

    for (size_t i = 0; i < sizeof stack; i++)
        stack[i] = -1;
    return unused;
}

/* The thread sanitizer lets no such child start a thread. */
static void reuse_the_stacks_of_the_parents_threads(void)
{
#ifndef __SANITIZE_THREAD__
    pthread_t threads[3];

    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, overwrite_stack, NULL), 0);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_join(threads[i], NULL);
#endif
}

START_TEST(a_child_works_whatever_the_parents_threads_were_doing)
{
    atomic_bool is_ending = false;
    pthread_t threads[3];

    start();
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, sync_until, &is_ending), 0);
    ASSERT_EVENTUALLY(threads_started == ARRAY_SIZE(threads));
    for (int i = 0; i < FORKS; i++) {
        pid_t child = process_fork((uid_t)-1);

        if (child == 0) {
            attnd_client *own = daemon_connect(&server);

            reuse_the_stacks_of_the_parents_threads();
            attnd_disconnect(client);
            sample_init(&sample, own, 2, 3);
            sample_run(&sample, own);
            _exit(EXIT_SUCCESS);
        }
        process_join(child);
    }
    is_ending = true;
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_join(threads[i], NULL);
    finish();
}
END_TEST

START_TEST(a_child_does_not_hold_its_parents_socket)
{
    start();

    unsigned fds = process_count_fds(getpid());
    pid_t child = process_fork((uid_t)-1);
    if (child == 0)
        _exit(process_count_fds(getpid()) != fds - 1);
    process_join(child);
    finish();
}
END_TEST

int main(void)
{
    return harness_run("waiting",
                       (const TTest *[]){every_call_can_be_given_up_and_leaves_nothing_behind,
                                         an_op_that_is_given_up_is_cancelled, a_full_socket_can_be_given_up,
                                         a_full_backlog_can_be_given_up, reconnecting_can_be_given_up,
                                         a_child_works_whatever_the_parents_threads_were_doing,
                                         a_child_does_not_hold_its_parents_socket, NULL});
}
