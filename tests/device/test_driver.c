/* How the GPU device treats its driver, seen from the stand-in: other chips and releases, the calls that it
 * spares, and calls that fail.
 *
 * Usage: test_driver ARCH */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "kernels/gpu/modules.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "tests/device/exporter.h"
#include "tests/device/rig.h"
#include "tests/standin/standin.h"

#define WHOLE UINT64_MAX

static const char *arch;

static void pose_as(const char *name)
{
    snprintf(standin.devices[0].arch, sizeof standin.devices[0].arch, "%s", name);
}

static void set_up(void)
{
    pose_as(arch);
    standin.device_count = 1;
    standin.memory_bytes = 64 * MIB;
}

static void assert_nothing_is_left(void)
{
    ck_assert_uint_eq(standin.objects, 0);
    ck_assert_uint_eq(standin.device_bytes, 0);
    ck_assert_uint_eq(standin.pinned_bytes, 0);
}

static void fail_next(const char *call, int code)
{
    snprintf(standin.fail_name, sizeof standin.fail_name, "%s", call);
    standin.fail_error = code;
    standin.fail_in = 1;
}

/* A transposing copy, which needs a kernel and, if it is large, a stage for each side on the host. */
static attnd_op transpose_op(enum site from, enum site to, int64_t rows)
{
    attnd_tensor dst = attnd_tensor_dense(ATTND_INT64, SHAPE(rows, 4, 16));

    dst.strides[0] = 16;
    dst.strides[1] = rows * 16 + 8;
    return (attnd_op){.kind = ATTND_COPY,
                      .src = rig_dense(from, ATTND_INT64, SHAPE(rows, 4, 16)),
                      .dst = rig_place(to, dst)};
}

static attnd_op append_op(void)
{
    return (attnd_op){
        .kind = ATTND_APPEND,
        .k = rig_dense(SITE_CARD, ATTND_FP16, SHAPE(1, 4, 2, 16)),
        .v = rig_dense(SITE_CARD, ATTND_FP16, SHAPE(1, 4, 2, 16)),
        .k_new = rig_dense(SITE_PLAIN, ATTND_FP16, SHAPE(1, 1, 2, 16)),
        .v_new = rig_dense(SITE_PLAIN, ATTND_FP16, SHAPE(1, 1, 2, 16)),
        .k_lengths = rig_integers(SITE_PLAIN, (int32_t[]){2}, SHAPE(1)),
    };
}

/* The stand-in loads only a code object whose header names its chip. */
START_TEST(every_chip_loads_its_code_target_under_its_own_name)
{
    static const char *const names[] = {
#define CHIP(name, ...) #name,
#include "kernels/gpu/chips.def"
    };

    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        const struct gpu_chip *chip = gpu_chip_find(names[i]);
        const struct gpu_module *module = gpu_module_find(chip->code_arch, "small");
        char target[32];

        ck_assert_uint_eq(strlen(chip->name), strlen(chip->code_arch));
        pose_as(chip->name);
        if (!module) {
            ASSERT_FAILS(rig_open(), ATTND_UNSUPPORTED, "this build has no kernels for");
            continue;
        }

        size_t bytes;
        AUTO_FREE char *code = gpu_module_unpack(module, chip, &bytes);
        ck_assert(
            memmem(code, bytes, target, (size_t)snprintf(target, sizeof target, "amdhsa--%s", chip->name)));
        rig_setup();
        ck_assert(rig.gpu->info.shares_host_memory == chip->integrated);

        const attnd_op op = transpose_op(SITE_CARD, SITE_CARD, 8);
        ASSERT_OK(rig_check(&op, 1, WHOLE));
        rig_close();
    }
}
END_TEST

START_TEST(other_chips_are_refused_by_name)
{
    static const char *const others[] = {"gfx906",  "gfx908",  "gfx90c", "gfx940",
                                         "gfx1010", "gfx1170", "gfx1250"};

    for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
        char refusal[32];

        snprintf(refusal, sizeof refusal, "%s is not supported", others[i]);
        pose_as(others[i]);
        ASSERT_FAILS(rig_open(), ATTND_UNSUPPORTED, refusal);
        ck_assert_ptr_nonnull(strstr(rig.error.message, "--device cpu"));
    }
}
END_TEST

START_TEST(what_is_missing_is_named)
{
    struct device *device;
    unsigned count;

    ASSERT_FAILS(gpu_device_open(BACKEND_HIP, 1, &rig_options, &device, &rig.error), ATTND_NOT_FOUND,
                 "no hip:1");
    ASSERT_FAILS(gpu_device_count(BACKEND_HIP, &(struct device_options){.hip_library = "no/such.so"}, &count,
                                  &rig.error),
                 ATTND_NOT_FOUND, "no/such.so");
    ASSERT_FAILS(gpu_device_count(BACKEND_HIP, &(struct device_options){.hip_library = "libm.so.6"}, &count,
                                  &rig.error),
                 ATTND_UNSUPPORTED, "has no hipInit");
    standin.version = standin_version(4, 5);
    ASSERT_FAILS(rig_open(), ATTND_UNSUPPORTED, "too old");
    standin.device_count = 0;
    ASSERT_FAILS(rig_open(), ATTND_NOT_FOUND, "HIP finds no GPU");
}
END_TEST

START_TEST(a_gpu_is_found_by_its_pci_address)
{
    struct device *device;
    unsigned ordinal;

    standin.devices[1] = standin.devices[0];
    standin.device_count = 2;
    ASSERT_OK(gpu_device_find(BACKEND_HIP, &rig_options, "0000:C2:00.0", &ordinal, &rig.error));
    ASSERT_OK(gpu_device_open(BACKEND_HIP, ordinal, &rig_options, &device, &rig.error));
    ck_assert_str_eq(device->info.name, "hip:1");
    ck_assert_str_eq(device->info.arch, arch);
    ck_assert_str_eq(device->info.pci_address, "0000:c2:00.0");
    device->ops->close(device);
    ASSERT_FAILS(gpu_device_find(BACKEND_HIP, &rig_options, "0000:01:00.0", &ordinal, &rig.error),
                 ATTND_NOT_FOUND, "0000:01:00.0");
}
END_TEST

static attnd_status import(const struct exporter *exporter, uint64_t bytes, struct memory **memory)
{
    struct import claim = {.fd = exporter->fd, .bytes = bytes};

    memcpy(claim.ipc_handle, exporter->ipc_handle, sizeof claim.ipc_handle);
    return rig.gpu->ops->import(rig.gpu, &claim, memory, &rig.error);
}

/* The engine would exit after losing a device. These tests clean up instead, once the card has stopped. */
static void await_every_stream(const struct driver *driver)
{
    uint64_t address;

    ck_assert_int_eq(driver->allocate(&address, 1), DRIVER_OK);
    ck_assert_int_eq(driver->free(address), DRIVER_OK);
}

static attnd_status use_import(const struct exporter *exporter)
{
    static const char sent[] = "through the import";
    char received[sizeof sent] = "";
    struct memory *memory;

    TRY(import(exporter, EXPORT_BYTES, &memory));
    attnd_status status = rig_write(memory, sent, sizeof sent);
    if (status == ATTND_OK)
        status = rig_read(memory, received, sizeof received);
    if (status == ATTND_DEVICE)
        await_every_stream(&exporter->card.driver);
    rig.gpu->ops->free(rig.gpu, memory);
    ck_assert(status != ATTND_OK || strcmp(received, sent) == 0);
    return status;
}

static const int releases[][2] = {{5, 2}, {5, 7}, {6, 0}, {6, 3}, {7, 0}, {7, 1}};

START_TEST(each_release_computes_and_imports)
{
    struct exporter exporter;
    struct memory *memory;
    char seen[8];

    standin.version = standin_version(releases[_i][0], releases[_i][1]);
    rig_setup();
    const attnd_op op = transpose_op(SITE_PLAIN, SITE_PINNED, 300);
    ASSERT_OK(rig_check(&op, 1, WHOLE));

    for (int by_fd = 0; by_fd < 2; by_fd++) {
        if (!exporter_open(&exporter, &hip_runtime, rig_options.hip_library, by_fd)) {
            ck_assert_int_lt(standin.version, standin_version(6, 2));
            ASSERT_FAILS(import(&(struct exporter){.fd = 0}, 1, &memory), ATTND_UNSUPPORTED,
                         "use an IPC handle");
            continue;
        }
        ASSERT_FAILS(import(&exporter, 2 * EXPORT_BYTES, &memory), ATTND_INVALID, "bytes");
        ASSERT_OK(use_import(&exporter));
        exporter_read(&exporter, seen, sizeof seen);
        ck_assert_mem_eq(seen, "through ", sizeof seen);
        exporter_close(&exporter);
    }
    ASSERT_FAILS(import(&(struct exporter){.fd = -1}, 1, &memory), ATTND_INVALID, "ipc_handle");
    rig_close();
}
END_TEST

START_TEST(an_import_that_does_not_map_is_refused)
{
    struct exporter exporter;
    struct memory *memory;

    standin.version = _i ? standin_version(7, 2) : standin_version(6, 3);
    rig_setup();
    ck_assert(exporter_open(&exporter, &hip_runtime, rig_options.hip_library, true));
    standin.skips_mappings = true;
    ASSERT_FAILS(import(&exporter, EXPORT_BYTES, &memory), ATTND_INVALID, "fd: ");
    standin.skips_mappings = false;
    standin.old_kernel = true;
    ASSERT_FAILS(import(&exporter, EXPORT_BYTES, &memory), ATTND_UNSUPPORTED, "too old to import by fd");
    standin.old_kernel = false;
    ASSERT_OK(use_import(&exporter));
    exporter_close(&exporter);
    rig_close();
}
END_TEST

START_TEST(a_handle_that_the_kernels_driver_cannot_open_names_the_remedy)
{
    struct exporter exporter;
    struct memory *memory;

    rig_setup();
    ck_assert(exporter_open(&exporter, &hip_runtime, rig_options.hip_library, false));
    standin.in_tree_driver = true;
    unsetenv("HSA_ENABLE_IPC_MODE_LEGACY");
    ASSERT_FAILS(import(&exporter, EXPORT_BYTES, &memory), ATTND_INVALID,
                 "HSA_ENABLE_IPC_MODE_LEGACY=0 for both the client and attnd (ROCm 6.3 or later)");
    setenv("HSA_ENABLE_IPC_MODE_LEGACY", "0", true);
    ASSERT_OK(use_import(&exporter));
    exporter_close(&exporter);
    rig_close();
}
END_TEST

START_TEST(a_failure_is_not_left_for_the_callers_next_launch)
{
    struct card card;

    standin.version = standin_version(7, 2);
    fail_next("hipDeviceGetAttribute", DRIVER_INVALID_VALUE);
    ASSERT_FAILS(card_open(&card, &hip_runtime, rig_options.hip_library, 0, false, &rig.error), ATTND_SYSTEM,
                 "describe");
    ck_assert_int_eq(card.driver.clear_error(), DRIVER_OK);
}
END_TEST

START_TEST(an_integrated_chip_is_known_though_hip_does_not_mark_it)
{
    bool is_integrated = false;

    standin.version = standin_version(6, 1);
    pose_as("gfx1103");
    ASSERT_OK(gpu_device_is_integrated(BACKEND_HIP, 0, &rig_options, &is_integrated, &rig.error));
    ck_assert(is_integrated);
}
END_TEST

START_TEST(an_integrated_gpu_computes_in_place)
{
    struct work work;

    standin.devices[0].integrated = true;
    rig_setup();
    ck_assert(rig.gpu->info.shares_host_memory);
    const attnd_op op = transpose_op(SITE_PINNED, SITE_PINNED, 600),
                   staged = transpose_op(SITE_PLAIN, SITE_PINNED, 600);
    ASSERT_OK(rig_check(&op, 1, WHOLE));
    ASSERT_OK(rig_check(&staged, 1, WHOLE));

    rig_lower(op, &work);
    fail_next("hipMemcpyHtoDAsync", DRIVER_INVALID_VALUE);
    const uint64_t launches = standin.launches;
    ASSERT_OK(rig_run(&work, 1, WHOLE));
    ck_assert_uint_eq(work.scratch_bytes, 0);
    ck_assert_uint_eq(standin.launches - launches, 1);
    rig_close();
}
END_TEST

START_TEST(an_inline_op_makes_one_copy_and_no_allocation)
{
    static const struct {
        const char *name;
        uint64_t count;
    } calls[] = {
        {"hipMalloc", 0},        {"hipMemcpyHtoDAsync", 1},   {"hipMemcpyDtoHAsync", 0},
        {"hipMemsetD8Async", 0}, {"hipModuleGetFunction", 0}, {"hipModuleLaunchKernel", 1},
    };
    struct work work;

    rig_setup();
    const attnd_op ops[] = {transpose_op(SITE_PLAIN, SITE_PLAIN, 16), append_op()};
    for (const attnd_op *op = ops; op < ops + ARRAY_SIZE(ops); op++) {
        ASSERT_OK(rig_check(op, 1, WHOLE));
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
            fail_next(calls[i].name, DRIVER_INVALID_VALUE);
            standin.fail_in += calls[i].count;
            rig_lower(*op, &work);
            ASSERT_OK(rig_run(&work, 1, WHOLE));
            ck_assert_uint_eq(standin.fail_in, 1);
        }
        standin.fail_in = 0;
    }
    rig_close();
}
END_TEST

START_TEST(the_pool_reuses_memory_until_it_is_needed_or_trimmed)
{
    struct memory *memory;

    rig_setup();
    const uint64_t before = standin.device_bytes, room = standin.memory_bytes - before;
    for (int round = 0; round < 3; round++) {
        ASSERT_OK(rig.gpu->ops->allocate(rig.gpu, 4 * MIB - (uint64_t)round, &memory, &rig.error));
        rig.gpu->ops->free(rig.gpu, memory);
        ck_assert_uint_eq(standin.device_bytes, before + 4 * MIB);
    }
    ASSERT_OK(rig.gpu->ops->allocate(rig.gpu, room - 3 * MIB, &memory, &rig.error));
    rig.gpu->ops->free(rig.gpu, memory);
    rig.gpu->ops->trim(rig.gpu);
    ck_assert_uint_eq(standin.device_bytes, before);
    rig_close();
}
END_TEST

START_TEST(a_buffer_is_not_unpinned_while_the_card_is_busy)
{
    void *host = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct work work;
    struct slice slice = {.works = {&work}, .count = 1};
    struct memory *memory;

    rig_setup();
    const uint64_t before = standin.pinned_bytes;
    ASSERT_OK(rig.gpu->ops->pin(rig.gpu, host, MIB, &memory, &rig.error));
    rig_lower(transpose_op(SITE_PLAIN, SITE_PLAIN, 4), &work);
    ASSERT_OK(rig.gpu->ops->prepare(rig.gpu, &work, &rig.error));
    rig.gpu->ops->launch(rig.gpu, &slice);
    rig.gpu->ops->free(rig.gpu, memory);
    munmap(host, MIB);
    ck_assert_uint_eq(standin.pinned_bytes, before + MIB);

    while (!rig.gpu->ops->reap(rig.gpu, &slice))
        clock_relax();
    rig.gpu->ops->release(rig.gpu, &work);
    rig.gpu->ops->trim(rig.gpu);
    ck_assert_uint_eq(standin.pinned_bytes, before);
    rig_close();
}
END_TEST

START_TEST(a_work_may_be_given_up_between_slices)
{
    struct work work;

    rig_setup();
    rig_lower(transpose_op(SITE_PLAIN, SITE_PLAIN, 600), &work);
    ASSERT_OK(rig.gpu->ops->prepare(rig.gpu, &work, &rig.error));
    rig_slice(&work, 1, 1);
    ck_assert(!work.done);
    rig.gpu->ops->release(rig.gpu, &work);
    rig_close();
}
END_TEST

START_TEST(a_fault_loses_the_device_and_writes_nothing)
{
    static char before[16 * 4 * 16 * 8];

    standin.version = standin_version(7, 0); /* earlier releases abort the process */
    rig_setup();
    const attnd_op op = transpose_op(SITE_PLAIN, SITE_PLAIN, 16);
    memcpy(before, op.dst->data, sizeof before);
    standin.fault_in = 1;
    ASSERT_FAILS(rig_check(&op, 1, WHOLE), ATTND_DEVICE, "illegal memory access");
    ck_assert_mem_eq(op.dst->data, before, sizeof before);
    standin.lost = false;
    rig_close();
}
END_TEST

/* Reaches every driver call that the device makes. */
static attnd_status do_everything(const struct exporter exporters[2])
{
    rig_clear();
    attnd_op staged = transpose_op(SITE_PINNED, SITE_PLAIN, 260), appends[] = {append_op(), append_op()};

    staged.profile = true;
    TRY(rig_check(&staged, 1, WHOLE));
    TRY(rig_check(appends, ARRAY_SIZE(appends), WHOLE));
    TRY(use_import(&exporters[0]));
    return use_import(&exporters[1]);
}

/* A call that releases something and fails has kept it, which nobody can mend. */
static const char *const fallible[] = {
    "hipInit",
    "hipRuntimeGetVersion",
    "hipGetDeviceCount",
    "hipGetDevicePropertiesR0600",
    "hipDeviceGetAttribute",
    "hipGetDevice",
    "hipDeviceGetName",
    "hipDeviceTotalMem",
    "hipDeviceGetPCIBusId",
    "hipDeviceGetStreamPriorityRange",
    "hipMalloc",
    "hipHostMalloc",
    "hipHostRegister",
    "hipHostGetDevicePointer",
    "hipStreamCreateWithPriority",
    "hipStreamWaitEvent",
    "hipMemcpyHtoDAsync",
    "hipMemcpyDtoHAsync",
    "hipMemsetD8Async",
    "hipEventCreateWithFlags",
    "hipEventRecord",
    "hipEventQuery",
    "hipEventElapsedTime",
    "hipModuleLoadData",
    "hipModuleGetFunction",
    "hipModuleLaunchKernel",
    "hipThreadExchangeStreamCaptureMode",
    "hipIpcOpenMemHandle",
    "hipMemGetAddressRange",
    "hipMemImportFromShareableHandle",
    "hipMemAddressReserve",
    "hipMemMap",
    "hipMemSetAccess",
};

/* Returns whether there was an nth call. What succeeds is right, and unless the device is lost it goes on. */
static bool survive_failure(const char *call, uint64_t nth, const struct exporter exporters[2])
{
    fail_next(call, nth % 2 ? DRIVER_OUT_OF_MEMORY : DRIVER_INVALID_VALUE);
    standin.fail_in = nth;
    if (rig_open() != ATTND_OK) {
        ck_assert_uint_eq(standin.fail_in, 0);
        return true;
    }

    const attnd_status status = do_everything(exporters);
    const bool struck = standin.fail_in == 0;
    standin.fail_in = 0;
    ck_assert_msg(struck || status == ATTND_OK, "%s", rig.error.message);
    ck_assert_int_eq(status == ATTND_DEVICE, struck && strcmp(call, "hipEventQuery") == 0);
    if (status != ATTND_OK && status != ATTND_DEVICE)
        ASSERT_OK(do_everything(exporters));
    rig_close();
    return struck;
}

START_TEST(each_call_may_fail_in_turn)
{
    struct exporter exporters[2];
    uint64_t nth = 1;

    for (int by_fd = 0; by_fd < 2; by_fd++)
        ck_assert(exporter_open(&exporters[by_fd], &hip_runtime, rig_options.hip_library, by_fd));

    const uint64_t objects = standin.objects;
    for (; survive_failure(fallible[_i], nth, exporters); nth++)
        ck_assert_msg(standin.objects == objects, "a leak after call %d of %s", (int)nth, fallible[_i]);
    ck_assert_msg(nth > 1, "%s is never called", fallible[_i]);
    exporter_close(&exporters[0]);
    exporter_close(&exporters[1]);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc != 2 || !rig_choose("libhip-standin.so"))
        return EXIT_FAILURE;
    arch = argv[1];

    Suite *suite = suite_create("driver");
    TCase *tests = tcase_create("driver");
    tcase_set_timeout(tests, 120);
    tcase_add_checked_fixture(tests, set_up, assert_nothing_is_left);
    tcase_add_test(tests, every_chip_loads_its_code_target_under_its_own_name);
    tcase_add_test(tests, other_chips_are_refused_by_name);
    tcase_add_test(tests, what_is_missing_is_named);
    tcase_add_test(tests, a_gpu_is_found_by_its_pci_address);
    tcase_add_loop_test(tests, each_release_computes_and_imports, 0, ARRAY_SIZE(releases));
    tcase_add_loop_test(tests, an_import_that_does_not_map_is_refused, 0, 2);
    tcase_add_test(tests, a_handle_that_the_kernels_driver_cannot_open_names_the_remedy);
    tcase_add_test(tests, a_failure_is_not_left_for_the_callers_next_launch);
    tcase_add_test(tests, an_integrated_chip_is_known_though_hip_does_not_mark_it);
    tcase_add_test(tests, an_integrated_gpu_computes_in_place);
    tcase_add_test(tests, an_inline_op_makes_one_copy_and_no_allocation);
    tcase_add_test(tests, the_pool_reuses_memory_until_it_is_needed_or_trimmed);
    tcase_add_test(tests, a_buffer_is_not_unpinned_while_the_card_is_busy);
    tcase_add_test(tests, a_work_may_be_given_up_between_slices);
    tcase_add_test(tests, a_fault_loses_the_device_and_writes_nothing);
    tcase_add_loop_test(tests, each_call_may_fail_in_turn, 0, ARRAY_SIZE(fallible));
    suite_add_tcase(suite, tests);
    return rig_main(suite, false);
}
