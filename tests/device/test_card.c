/* What only a GPU has, through a daemon: imported buffers, and faults.
 *
 * Usage: test_card hip|cuda [HIP_LIBRARY]. With no library, it is skipped unless the machine has such a GPU.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/macros.h"
#include "os/handle.h"
#include "tests/device/exporter.h"
#include "tests/support/sample.h"

static const struct runtime *runtime;
static const char *library;
static const char *arguments[5] = {"--device"};

static attnd_import import_of(const struct exporter *exporter)
{
    return (attnd_import){
        .size = sizeof(attnd_import),
        .fd = exporter->fd,
        .ipc_handle = exporter->fd < 0 ? exporter->ipc_handle : NULL,
        .bytes = EXPORT_BYTES,
        .pci_address = exporter->pci_address,
    };
}

/* Lays a sample's tensors out one after another, in `image` and as `imported` tensors of `buffer`. */
static void lay_out(const struct sample *sample, char *image, attnd_buffer *buffer, attnd_tensor imported[4])
{
    const attnd_tensor *tensors[] = {&sample->q, &sample->k, &sample->v, &sample->out};
    uint64_t offset = 0;

    for (size_t i = 0; i < ARRAY_SIZE(tensors); i++) {
        memcpy(image + offset, tensors[i]->data, sample_bytes(tensors[i]));
        imported[i] = *tensors[i];
        imported[i].buffer = buffer;
        imported[i].offset = offset;
        imported[i].data = NULL;
        offset += sample_bytes(tensors[i]);
    }
}

static void compute_in_import(bool by_fd)
{
    static char image[EXPORT_BYTES];
    struct daemon daemon;
    struct exporter exporter;
    struct sample sample;
    attnd_tensor tensors[4];
    attnd_buffer *buffer;

    daemon_start(&daemon, arguments);
    attnd_client *client = daemon_connect(&daemon);
    ck_assert_msg(exporter_open(&exporter, runtime, library, by_fd), "this runtime cannot export by fd");

    attnd_import import = import_of(&exporter);
    import.bytes *= 2;
    ASSERT_FAILS(attnd_buffer_import(client, &import, &buffer, &error), ATTND_INVALID, "bytes");
    import = import_of(&exporter);
    ASSERT_OK(attnd_buffer_import(client, &import, &buffer, &error));

    sample_init(&sample, client, 70, 90);
    lay_out(&sample, image, buffer, tensors);
    exporter_write(&exporter, image, sizeof image);
    attnd_op op = {
        .size = sizeof op, .q = &tensors[0], .k = &tensors[1], .v = &tensors[2], .out = &tensors[3]};
    ASSERT_OK(attnd_run(client, &op, NULL, &error));
    exporter_read(&exporter, image, sizeof image);
    memcpy(sample.out.data, image + tensors[3].offset, sample_bytes(&sample.out));
    sample_verify_op(&sample.op);

    tensors[3].offset = EXPORT_BYTES - 2;
    ASSERT_FAILS(attnd_run(client, &op, NULL, &error), ATTND_INVALID, "out: runs outside its buffer");

    /* An import by fd keeps the memory, whatever its exporter does. */
    if (by_fd) {
        exporter_close(&exporter);
        op.out = &sample.out;
        memset(sample.out.data, 0xFF, sample_bytes(&sample.out));
        ASSERT_OK(attnd_run(client, &op, NULL, &error));
        sample_verify_op(&sample.op);
    }
    attnd_disconnect(client);
    daemon_stop(&daemon);
    if (!by_fd)
        exporter_close(&exporter);
}

START_TEST(an_allocation_is_imported_by_fd)
{
    compute_in_import(true);
}
END_TEST

START_TEST(an_allocation_is_imported_by_ipc_handle)
{
    compute_in_import(false);
}
END_TEST

START_TEST(what_is_no_allocation_is_refused)
{
    static const unsigned char nothing[64];
    struct daemon daemon;
    struct sample sample;
    attnd_device device = {.size = sizeof device};
    attnd_buffer *buffer;

    daemon_start(&daemon, arguments);
    attnd_client *client = daemon_connect(&daemon);
    ASSERT_OK(attnd_get_device(client, 0, &device, &error));

    AUTO_CLOSE int fd = memfd_create("empty", MFD_CLOEXEC);
    attnd_import import = {
        .size = sizeof import, .fd = fd, .bytes = EXPORT_BYTES, .pci_address = device.pci_address};
    ASSERT_FAILS(attnd_buffer_import(client, &import, &buffer, &error), ATTND_INVALID, "fd: ");
    import.fd = -1;
    import.ipc_handle = nothing;
    ASSERT_FAILS(attnd_buffer_import(client, &import, &buffer, &error), ATTND_INVALID, "ipc_handle: ");
    import.pci_address = "ffff:ff:1f.7";
    ASSERT_FAILS(attnd_buffer_import(client, &import, &buffer, &error), ATTND_NOT_FOUND, "ffff:ff:1f.7");

    sample_init(&sample, client, 70, 90);
    sample_run(&sample, client);
    attnd_disconnect(client);
    daemon_stop(&daemon);
}
END_TEST

/* Before ROCm 7 the runtime aborts the daemon, so the op is cut off. Otherwise the daemon answers, then
 * exits. */
START_TEST(a_fault_ends_the_daemon_and_clients_carry_on_with_the_next)
{
    struct daemon daemon;
    struct sample sample, bystanders;
    attnd_error fault = ATTND_ERROR_INIT;

    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    daemon_start(&daemon, arguments);
    attnd_client *client = daemon_connect(&daemon), *bystander = daemon_connect(&daemon);
    sample_init(&sample, client, 70, 90);
    sample_init(&bystanders, bystander, 70, 90);
    sample_run(&bystanders, bystander);

    attnd_tensor on_card = attnd_tensor_dense(ATTND_BF16, 4, sample.q.shape);
    ASSERT_OK(attnd_tensor_alloc_device(client, NULL, &on_card, &error));
    const attnd_op copy = {.size = sizeof copy, .kind = ATTND_COPY, .src = &sample.q, .dst = &on_card};
    attnd_run(client, &copy, NULL, &fault);
    ck_assert_msg(fault.status == ATTND_DEVICE ||
                      (fault.status == ATTND_INTERRUPTED && runtime == &hip_runtime),
                  "%s: %s", attnd_status_name(fault.status), fault.message);
    ck_assert_int_ne(daemon_wait(&daemon), 0);

    daemon_restart(&daemon, arguments);
    sample_run(&sample, client);
    sample_run(&bystanders, bystander);
    ASSERT_FAILS(attnd_run(client, &copy, NULL, &error), ATTND_LOST, "dst");
    attnd_disconnect(client);
    attnd_disconnect(bystander);
    daemon_stop(&daemon);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc < 2)
        return EXIT_FAILURE;
    runtime = strcmp(argv[1], "hip") == 0 ? &hip_runtime : &cuda_runtime;
    arguments[1] = runtime->name;
    if (argc > 2) {
        arguments[2] = "--hip-library";
        arguments[3] = library = argv[2];
    } else if (access(runtime == &hip_runtime ? "/dev/kfd" : "/dev/nvidiactl", F_OK) != 0) {
        return 77;
    }
    return harness_run(
        "card", (const TTest *[]){an_allocation_is_imported_by_fd, an_allocation_is_imported_by_ipc_handle,
                                  what_is_no_allocation_is_refused,
                                  a_fault_ends_the_daemon_and_clients_carry_on_with_the_next, NULL});
}
