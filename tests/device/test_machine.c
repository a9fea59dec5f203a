/* What a daemon meets on an AMD machine: resets, renamed and integrated GPUs, wheels, slow imports. The GPUs
 * are the stand-in's, and the kernel's view of them is a folder that each test makes up.
 *
 * Usage: test_machine ARCH */
#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/macros.h"
#include "tests/device/exporter.h"
#include "tests/support/sample.h"

#define MI210 90010
#define RX7900 110000
#define RX9070 120001
#define RAPHAEL 100306

static const char *arch, *library;
static const char *automatic[] = {"--device", "auto", "--hip-library", NULL, NULL};
static char root[] = "/tmp/attnd-machine-XXXXXX";
static struct daemon server;

static FILE *create(const char *name)
{
    char path[256];

    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }

    FILE *file = fopen(path, "we");
    ck_assert_ptr_nonnull(file);
    return file;
}

/* The stand-in's device `ordinal`, as the kernel lists it. A version of 0 is that of the stand-in's own chip.
 */
static void plug_in(unsigned ordinal, unsigned version)
{
    const unsigned own = strcmp(arch, "gfx90a") == 0 ? MI210 : RX7900;
    char name[96];

    snprintf(name, sizeof name, "sys/class/kfd/kfd/topology/nodes/%u/properties", ordinal + 1);

    FILE *node = create(name);
    fprintf(node, "simd_count 192\ngfx_target_version %u\nlocation_id %u\ndomain 0\n",
            version ? version : own, (0xC1 + ordinal) << 8);
    fclose(node);
}

static void pose_as_two(void)
{
    char chips[64];

    snprintf(chips, sizeof chips, "%s,%s", arch, arch);
    setenv("STANDIN_ARCH", chips, true);
}

static void set_up(void)
{
    static const char *const variables[] = {"HIP_VISIBLE_DEVICES",  "ROCR_VISIBLE_DEVICES",
                                            "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL",
                                            "GPU_MAX_HW_QUEUES",    "HIP_FORCE_DEV_KERNARG"};

    for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
        unsetenv(variables[i]);
    ck_assert_ptr_nonnull(mkdtemp(root));
    fclose(create("sys/class/kfd/kfd/topology/nodes/0/properties"));
    setenv("ATTND_TEST_ROOT", root, true);
    setenv("STANDIN_ARCH", arch, true);
    setenv("STANDIN_VERBOSE", "1", true);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void tear_down(void)
{
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void expect_log(const char *const arguments[], const char *present, const char *absent)
{
    daemon_start(&server, arguments);
    ck_assert_msg(daemon_has_logged(&server, present), "the log lacks: %s", present);
    ck_assert_msg(!daemon_has_logged(&server, absent), "the log has: %s", absent);
    daemon_stop(&server);
}

static void expect_no_start(const char *cause)
{
    daemon_make_folder(&server);
    server.pid = process_fork((uid_t)-1);
    if (server.pid == 0)
        daemon_exec(&server, automatic);
    ck_assert_int_eq(daemon_wait(&server), EXIT_FAILURE);
    ck_assert(daemon_has_logged(&server, cause) && daemon_has_logged(&server, "--device cpu"));
    daemon_remove_folder(&server);
}

START_TEST(the_cpu_does_not_replace_a_card_that_is_in_a_reset)
{
    setenv("STANDIN_ARCH", "", true);
    plug_in(0, 0);
    expect_log(automatic, "there is no /dev/kfd", "serving hip");
    fclose(create("dev/kfd"));
    expect_no_start("may be in a reset");

    setenv("ROCR_VISIBLE_DEVICES", "", true);
    expect_log(automatic, "serving cpu", "reset");
    unsetenv("ROCR_VISIBLE_DEVICES");
    plug_in(0, RAPHAEL);
    expect_log(automatic, "serving cpu", "reset");
}
END_TEST

START_TEST(wsl2_needs_no_kfd_and_keeps_tiles_short)
{
    uint64_t tile_ms;

    fclose(create("dev/dxg"));
    daemon_start(&server, automatic);

    attnd_client *client = daemon_connect(&server);
    ASSERT_OK(attnd_get_limit(client, "gpu_tile_ms", &tile_ms, &error));
    ck_assert_uint_eq(tile_ms, 250);
    ck_assert(daemon_has_logged(&server, "serving hip:0") && !attnd_has_feature(client, "import"));
    attnd_disconnect(client);
    daemon_stop(&server);

    setenv("STANDIN_ARCH", "", true);
    expect_log(automatic, "serving cpu", "/dev/kfd");
}
END_TEST

START_TEST(the_cpu_does_not_replace_a_card_that_computes_wrongly)
{
    setenv("STANDIN_SKIP", "1", true);
    expect_no_start("fails its self-test");
}
END_TEST

START_TEST(the_library_that_hip_needs_is_found_beside_it)
{
    setenv("STANDIN_COMGR", "libamd_comgr-standin.so.3", true);
    expect_log(automatic, "serving hip:0", "serving cpu");
    setenv("STANDIN_COMGR", "libamd_comgr-absent.so.3", true);
    expect_log(automatic, "serving cpu", "serving hip");
}
END_TEST

START_TEST(an_idle_daemon_holds_one_hardware_queue)
{
    plug_in(0, 0);
    expect_log(automatic, "hardware queue 1", "hardware queue 2");
}
END_TEST

/* Each of two GPUs makes a stream for its self-test. The further ones are only in the kernel's list. */
START_TEST(streams_share_a_hardware_queue_beside_rdna3_or_4_unless_the_user_says_otherwise)
{
    pose_as_two();
    plug_in(2, MI210);
    expect_log(automatic, "hardware queue 2", "hardware queue 3");
    plug_in(3, RX9070);
    expect_log(automatic, "hardware queue 1", "hardware queue 2");
    plug_in(3, RX7900);
    expect_log(automatic, "hardware queue 1", "hardware queue 2");
    setenv("GPU_MAX_HW_QUEUES", "4", true);
    expect_log(automatic, "hardware queue 2", "hardware queue 3");
}
END_TEST

START_TEST(kernel_arguments_lie_on_the_card_unless_the_user_says_otherwise)
{
    expect_log(automatic, "arguments in device memory", "arguments in host memory");
    setenv("HIP_FORCE_DEV_KERNARG", "0", true);
    expect_log(automatic, "arguments in host memory", "arguments in device memory");
}
END_TEST

START_TEST(an_integrated_gpu_gets_clients_only_by_name_or_alone)
{
    attnd_device device = {.size = sizeof device};
    attnd_queue *queue;

    setenv("STANDIN_INTEGRATED", "1", true);
    expect_log(automatic, "serving hip:0", "serving cpu");
    pose_as_two();
    expect_log(automatic, "serving hip:1", "serving hip:0");

    daemon_start(&server, ARGUMENTS("--device", "hip", "--hip-library", library));
    attnd_client *client = daemon_connect(&server);
    for (int i = 0; i < 4; i++) {
        ASSERT_OK(attnd_queue_new(client, i == 3 ? "hip:0" : NULL, ATTND_BULK, &queue, &error));
        ASSERT_OK(attnd_queue_device(client, queue, &device, &error));
        ck_assert_str_eq(device.name, i == 3 ? "hip:0" : "hip:1");
    }
    attnd_disconnect(client);
    daemon_stop(&server);
}
END_TEST

START_TEST(a_renamed_chip_gets_no_code_of_another)
{
    pose_as_two();
    plug_in(0, 0);
    plug_in(1, RAPHAEL);
    expect_log(automatic, "hip:1: gfx1036 cannot run the code of", "serving hip:1");
}
END_TEST

START_TEST(pinned_pages_are_locked)
{
    struct sample sample;
    struct rlimit limit;

    ck_assert(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    ck_assert(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    daemon_start(&server, automatic);
    attnd_client *client = daemon_connect(&server);
    sample_init(&sample, client, 1, 4200);
    sample_run(&sample, client);

    /* Under a low limit they are still pinned, and the op still runs. */
    const uint64_t pinned = status_number(client, "users.0.held.pinned_bytes");
    ck_assert_uint_gt(pinned, 0);
    ck_assert_uint_ge(process_status(server.pid, "VmLck") * KIB, limit.rlim_cur > 2 * pinned ? pinned : 0);
    attnd_disconnect(client);
    daemon_stop(&server);
}
END_TEST

static void *import_slowly(void *context)
{
    attnd_client *client = daemon_connect(&server);
    attnd_buffer *buffer;

    ASSERT_OK(attnd_buffer_import(client, context, &buffer, &error));
    attnd_disconnect(client);
    return NULL;
}

/* The stand-in's handle names a descriptor of its exporter's. This one is opened only after another client's
 * op has run, so the import succeeds only if that op did not wait for it. */
START_TEST(an_import_that_waits_for_its_exporter_holds_nobody_up)
{
    const int32_t late_fd = 200;
    const size_t fd_offset = 20;
    struct exporter exporter;
    struct sample sample;
    pthread_t importer;
    int32_t fd;

    setenv("HSA_ENABLE_IPC_MODE_LEGACY", "0", true);
    daemon_start(&server, automatic);
    attnd_client *client = daemon_connect(&server);
    sample_init(&sample, client, 1, 16);
    sample_run(&sample, client);

    ck_assert(exporter_open(&exporter, &hip_runtime, library, false));
    memcpy(&fd, exporter.ipc_handle + fd_offset, sizeof fd);
    memcpy(exporter.ipc_handle + fd_offset, &late_fd, sizeof late_fd);

    attnd_import import = {.size = sizeof import,
                           .fd = -1,
                           .ipc_handle = exporter.ipc_handle,
                           .bytes = EXPORT_BYTES,
                           .pci_address = exporter.pci_address};
    ck_assert_int_eq(pthread_create(&importer, NULL, import_slowly, &import), 0);
    ASSERT_EVENTUALLY(status_number(client, "devices.0.used_bytes") >= EXPORT_BYTES);
    sample_run(&sample, client);
    ck_assert_int_eq(dup2(fd, late_fd), late_fd);
    pthread_join(importer, NULL);

    attnd_disconnect(client);
    daemon_stop(&server);
    exporter_close(&exporter);
}
END_TEST

int main(int argc, char **argv)
{
    TCase *cases = tcase_create("machine");

    if (argc != 2)
        return EXIT_FAILURE;
    arch = argv[1];
    automatic[3] = library = getenv("ATTND_STANDIN");
    tcase_add_checked_fixture(cases, set_up, tear_down);
    tcase_add_test(cases, the_cpu_does_not_replace_a_card_that_is_in_a_reset);
    tcase_add_test(cases, wsl2_needs_no_kfd_and_keeps_tiles_short);
    tcase_add_test(cases, the_cpu_does_not_replace_a_card_that_computes_wrongly);
    tcase_add_test(cases, the_library_that_hip_needs_is_found_beside_it);
    tcase_add_test(cases, an_idle_daemon_holds_one_hardware_queue);
    tcase_add_test(cases, streams_share_a_hardware_queue_beside_rdna3_or_4_unless_the_user_says_otherwise);
    tcase_add_test(cases, kernel_arguments_lie_on_the_card_unless_the_user_says_otherwise);
    tcase_add_test(cases, an_integrated_gpu_gets_clients_only_by_name_or_alone);
    tcase_add_test(cases, a_renamed_chip_gets_no_code_of_another);
    tcase_add_test(cases, pinned_pages_are_locked);
    tcase_add_test(cases, an_import_that_waits_for_its_exporter_holds_nobody_up);
    return harness_run_case("machine", cases);
}
