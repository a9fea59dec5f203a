/* What one user can do to another, with real users. It needs root. */
#include <fcntl.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "tests/service/faults.h"
#include "tests/service/scenario.h"
#include "tests/service/supervisor.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

#define EXIT_SKIPPED 77

enum {
    ALICE = 61001,
    BOB
};

static struct supervisor supervisor;

static void as_user(uid_t uid, void (*act)(void))
{
    pid_t pid = process_fork(uid);

    if (pid == 0) {
        act();
        _exit(EXIT_SUCCESS);
    }
    process_join(pid);
}

static void work(void)
{
    scenario_complete(supervisor.daemon.socket);
}

static void stall_the_closer(void)
{
    static struct raw raw;

    raw_connect(&raw, supervisor.daemon.socket);
    raw.fd = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    ASSERT_FAILS(raw_call(&raw, &error, "buffer_share", "{}"), ATTND_INVALID, "not a memfd");
    raw.fd = STDERR_FILENO;
    ASSERT_FAILS(raw_call(&raw, &error, "buffer_share", "{}"), ATTND_QUOTA, "--user-fds");
}

static void send_strays(void)
{
    static struct raw raw;

    raw_connect(&raw, supervisor.daemon.socket);
    raw.fd = STDERR_FILENO;
    ASSERT_FAILS(raw_call(&raw, &error, "sync", "{}"), ATTND_PROTOCOL, "takes no descriptor");
    work();
}

START_TEST(a_stalled_close_costs_only_its_own_user)
{
    supervisor_open(&supervisor, SOCK_SEQPACKET);

    struct faults *faults = faults_open(supervisor.daemon.folder);
    atomic_store(&faults->holds_folders, true);
    ck_assert(supervisor_spawn(&supervisor, ARGUMENTS("--user-fds", "61001=1")));
    as_user(ALICE, stall_the_closer);
    as_user(BOB, send_strays);
    ASSERT_EVENTUALLY(process_count_fds(supervisor.daemon.pid) <= supervisor.fds_at_rest + 1);
    atomic_store(&faults->holds_folders, false);
    supervisor_finish(&supervisor);
}
END_TEST

static void look_around(void)
{
    attnd_client *client = daemon_connect(&supervisor.daemon);
    attnd_sequence *sequence;

    ck_assert_uint_eq(status_count(client, "clients"), 1);
    ASSERT_FAILS(attnd_sequence_open(client, NULL, "prompt", &sequence, &error), ATTND_NOT_FOUND, "prompt");
    attnd_disconnect(client);
}

/* root comes first and leaves, so that a stranger inherits its place, and must not inherit its rights. */
START_TEST(many_users_take_bounded_room)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, 64, 0};
    attnd_sequence *sequence;

    supervisor_start(&supervisor, NULL);
    work();
    ck_assert_int_eq(seteuid(ALICE), 0);

    attnd_client *alice = daemon_connect(&supervisor.daemon);
    ck_assert_int_eq(seteuid(0), 0);
    ASSERT_OK(attnd_sequence_new(alice, NULL, &shape, &sequence, &error));
    ASSERT_OK(attnd_sequence_publish(sequence, "prompt", &error));
    for (uid_t uid = BOB; uid < BOB + 280; uid++) {
        ck_assert_int_eq(seteuid(uid), 0);
        look_around();
        ck_assert_int_eq(seteuid(0), 0);
    }
    ck_assert_uint_eq(status_count(alice, "users"), 256);
    ck_assert_uint_gt(status_number(alice, "users.0.uid"), ALICE);
    ck_assert_uint_eq(status_number(alice, "users.0.requests"), 0);
    ck_assert_uint_eq(status_number(alice, "users.1.uid"), ALICE);
    attnd_disconnect(alice);
    daemon_stop(&supervisor.daemon);
}
END_TEST

static void try_pinning_and_importing(void)
{
    bool is_trusted = getuid() != ALICE;
    attnd_client *client = daemon_connect(&supervisor.daemon);
    attnd_tensor from = sample_tensor(client, ATTND_FP32, 1, (int64_t[]){MIB / 2}), to = from;
    attnd_op copy = {sizeof copy, ATTND_COPY, .src = &from, .dst = &to};
    attnd_import import = {sizeof import, -1, (char[IPC_HANDLE_BYTES]){0}, MIB, "0000:ff:00.0"};
    char path[64];

    ASSERT_OK(attnd_tensor_alloc_device(client, NULL, &to, &error));
    ASSERT_OK(attnd_run(client, &copy, NULL, &error));
    snprintf(path, sizeof path, "users.%d.held.pinned_bytes", (int)status_count(client, "users") - 1);
    ck_assert_uint_eq(status_number(client, path), is_trusted ? sample_bytes(&from) : 0);
    ASSERT_FAILS(attnd_buffer_import(client, &import, &to.buffer, &error),
                 is_trusted ? ATTND_NOT_FOUND : ATTND_DENIED, is_trusted ? "pci_address" : "--user-trusted");
}

START_TEST(hip_pins_and_opens_ipc_handles_only_for_the_trusted)
{
    supervisor_start(&supervisor, ARGUMENTS("--user-trusted", "61002=yes"));
    as_user(ALICE, try_pinning_and_importing);
    as_user(BOB, try_pinning_and_importing);
    as_user(0, try_pinning_and_importing);
    supervisor_finish(&supervisor);
}
END_TEST

int main(void)
{
    const char *device = getenv("ATTND_TEST_DEVICE");

    if (geteuid() != 0) {
        puts("skipped: only root can act as other users");
        return EXIT_SKIPPED;
    }
    if (device && strcmp(device, "cpu") != 0)
        return harness_run("users",
                           (const TTest *[]){hip_pins_and_opens_ipc_handles_only_for_the_trusted, NULL});
    return harness_run("users", (const TTest *[]){a_stalled_close_costs_only_its_own_user,
                                                  many_users_take_bounded_room, NULL});
}
