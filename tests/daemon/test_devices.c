/* Several devices in one daemon: the CPU and two of the stand-in's GPUs. */
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "tests/support/sample.h"

static struct daemon server;
static attnd_client *client;

static void start(void)
{
    daemon_start(&server, ARGUMENTS("--device", "hip", "--device", "cpu", "--device", "hip:1",
                                    "--hip-library", getenv("ATTND_STANDIN")));
    client = daemon_connect(&server);
}

static void finish(void)
{
    attnd_disconnect(client);
    daemon_stop(&server);
}

static attnd_queue *queue_on(const char *name, const char *expected)
{
    attnd_device device = {.size = sizeof device};
    attnd_queue *queue;

    ASSERT_OK(attnd_queue_new(client, name, ATTND_BULK, &queue, &error));
    ASSERT_OK(attnd_queue_device(client, queue, &device, &error));
    ck_assert_str_eq(device.name, expected);
    return queue;
}

START_TEST(a_client_names_a_device_or_gets_the_least_loaded)
{
    attnd_device device = {.size = sizeof device};
    attnd_queue *queue;

    start();
    ck_assert_uint_eq(status_count(client, "devices"), 3);
    queue_on(NULL, "hip:1");
    queue_on(NULL, "cpu");
    queue_on("cpu", "cpu");
    ASSERT_OK(attnd_get_device(client, 0, &device, &error));
    queue_on(device.pci_address, "hip:0");
    queue_on(NULL, "hip:1");
    ASSERT_FAILS(attnd_queue_new(client, "cuda:0", ATTND_BULK, &queue, &error), ATTND_NOT_FOUND,
                 "it serves hip:0, hip:1, cpu");
    finish();
}
END_TEST

START_TEST(host_buffers_serve_every_device_and_the_rest_only_their_own)
{
    static const char *const names[] = {"hip:0", "hip:1", "cpu"};
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 2, 64, 0};
    attnd_sequence *sequence;
    struct sample sample;

    start();
    sample_init(&sample, client, 1, 5000); /* large enough to be pinned by each GPU */
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        sample.op.queue = queue_on(names[i], names[i]);
        sample_run(&sample, client);
    }
    ck_assert_uint_gt(status_number(client, "users.0.held.pinned_bytes"), 0);
    attnd_buffer_free(sample.k.buffer);
    attnd_buffer_free(sample.v.buffer);
    ck_assert_uint_eq(status_number(client, "users.0.held.pinned_bytes"), 0);

    ASSERT_OK(attnd_tensor_alloc_device(client, NULL, &sample.k, &error));
    sample.v = sample.k;
    ASSERT_FAILS(attnd_run(client, &sample.op, NULL, &error), ATTND_INVALID,
                 "k: lies on hip:0, but the op's queue is on cpu");
    ASSERT_OK(attnd_sequence_new(client, NULL, &shape, &sequence, &error));
    ASSERT_OK(attnd_sequence_publish(sequence, "here", &error));
    ASSERT_FAILS(attnd_sequence_open(client, sample.op.queue, "here", &sequence, &error), ATTND_INVALID,
                 "lies on hip:0");
    finish();
}
END_TEST

/* The machine's own NVIDIA cards are kept out. */
static const char *const *auto_among(const char *chips)
{
    static const char *arguments[] = {"--device", "auto", "--hip-library", NULL, NULL};

    arguments[3] = getenv("ATTND_STANDIN");
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    setenv("STANDIN_ARCH", chips, true);
    return arguments;
}

START_TEST(auto_takes_the_cpu_beside_a_chip_that_is_not_supported)
{
    daemon_start(&server, auto_among("gfx1010"));
    ck_assert(daemon_has_logged(&server, "gfx1010") && daemon_has_logged(&server, "serving cpu"));
    daemon_stop(&server);
}
END_TEST

/* An unsupported chip comes after the one that fails. */
static void expect_no_start(void)
{
    const char *supported = getenv("STANDIN_ARCH");
    char chips[64];

    ck_assert_ptr_nonnull(supported);
    snprintf(chips, sizeof chips, "%.*s,gfx1010", (int)strcspn(supported, ","), supported);
    daemon_make_folder(&server);
    server.pid = process_fork((uid_t)-1);
    if (server.pid == 0)
        daemon_exec(&server, auto_among(chips));
    ck_assert_int_eq(daemon_wait(&server), EXIT_FAILURE);
    ck_assert(daemon_has_logged(&server, "to do without the GPU"));
    daemon_remove_folder(&server);
}

START_TEST(auto_does_not_leave_a_gpu_that_faults_for_the_cpu)
{
    setenv("STANDIN_ROCM", "7.1", true);
    setenv("STANDIN_FAULT", "1", true);
    expect_no_start();
}
END_TEST

START_TEST(auto_does_not_leave_a_gpu_that_is_full_for_the_cpu)
{
    setenv("STANDIN_FAIL_NAME", "hipMalloc", true);
    setenv("STANDIN_FAIL", "1", true);
    expect_no_start();
}
END_TEST

int main(void)
{
    return harness_run("devices",
                       (const TTest *[]){a_client_names_a_device_or_gets_the_least_loaded,
                                         host_buffers_serve_every_device_and_the_rest_only_their_own,
                                         auto_takes_the_cpu_beside_a_chip_that_is_not_supported,
                                         auto_does_not_leave_a_gpu_that_faults_for_the_cpu,
                                         auto_does_not_leave_a_gpu_that_is_full_for_the_cpu, NULL});
}
