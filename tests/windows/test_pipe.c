/* The pipe below libattnd: its access rules, odd messages and handles, and threads that end in mid-call. It
 * needs a daemon at $ATTND_SOCKET. */
#include "os/windows/address.h"
#include "os/windows/pipe.h"
#include "os/windows/sid.h"

#include <aclapi.h>
#include <check.h>
#include <sddl.h>
#include <stdio.h>

#include "client/attnd.h"
#include "os/clock.h"
#include "os/listener.h"
#include "os/shm.h"
#include "os/thread.h"

#define ASSERT_OK(call)                                      \
    do {                                                     \
        attnd_error error = ATTND_ERROR_INIT;                \
        attnd_status got = (call);                           \
        ck_assert_msg(got == ATTND_OK, "%s", error.message); \
    } while (0)

static struct listener listener;
static os_socket client, server;
static char bytes[3 * LIMIT_PACKET_BYTES];

static void set_up(void)
{
    struct accepted accepted;
    char name[64];

    snprintf(name, sizeof name, "test-pipe-%d", process_id());
    ASSERT_OK(listener_open(&listener, name, OS_SOCKET_DEFAULT_MODE, &error));
    ASSERT_OK(socket_connect(&listener.address, &client, &error));
    WaitForSingleObject(handle_to_win32(listener.fd), INFINITE);
    ASSERT_OK(listener_accept(&listener, &accepted, &error));
    ck_assert_int_eq(accepted.pid, process_id());
    ck_assert(os_user_is_privileged(accepted.uid));
    server = accepted.fd;
}

static void tear_down(void)
{
    socket_close(&client);
    socket_close(&server);
    listener_close(&listener);
}

static enum packet_result receive(os_socket socket, size_t *length, struct packet_handles *handles)
{
    enum packet_result result;

    while ((result = packet_receive(socket, bytes, LIMIT_PACKET_BYTES, length, handles)) ==
           PACKET_WOULD_BLOCK)
        socket_wait(socket, CLOCK_NEVER);
    return result;
}

static HANDLE open_raw(void)
{
    struct utf16 name;

    ASSERT_OK(address_to_pipe_name(&listener.address, &name, &error));
    return CreateFileW(name.string, GENERIC_READ | GENERIC_WRITE, 0, NULL, OPEN_EXISTING, 0, NULL);
}

/* Wine keeps the rules but does not enforce them. */
START_TEST(the_rules_admit_only_this_user)
{
    AUTO_CLOSE_WIN32 HANDLE pipe = open_raw();
    PSECURITY_DESCRIPTOR descriptor;
    ACCESS_ALLOWED_ACE *rule;
    PSID owner;
    ACL *rules;

    ck_assert_int_eq(GetSecurityInfo(pipe, SE_KERNEL_OBJECT,
                                     OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner, NULL,
                                     &rules, NULL, &descriptor),
                     ERROR_SUCCESS);
    ck_assert(sid_is_own(owner));
    ck_assert_int_eq(rules->AceCount, 1);
    ck_assert(GetAce(rules, 0, (void **)&rule));
    ck_assert(rule->Header.AceType == ACCESS_ALLOWED_ACE_TYPE && sid_is_own(&rule->SidStart));
    LocalFree(descriptor);
}
END_TEST

START_TEST(a_client_refuses_a_pipe_of_another_owner)
{
    SECURITY_ATTRIBUTES attributes = {.nLength = sizeof attributes};
    struct socket_address address;
    os_socket socket;

    snprintf(address.path, sizeof address.path, "\\\\.\\pipe\\attnd-test-owner-%d", process_id());
    ck_assert(ConvertStringSecurityDescriptorToSecurityDescriptorA("O:BAD:(A;;GA;;;WD)", SDDL_REVISION_1,
                                                                   &attributes.lpSecurityDescriptor, NULL));

    AUTO_CLOSE_WIN32 HANDLE pipe =
        CreateNamedPipeA(address.path, PIPE_ACCESS_DUPLEX, PIPE_TYPE_MESSAGE, 1, 0, 0, 0, &attributes);
    ck_assert_ptr_ne(pipe, INVALID_HANDLE_VALUE);
    ck_assert_int_eq(socket_connect(&address, &socket, NULL), ATTND_DENIED);
    LocalFree(attributes.lpSecurityDescriptor);
}
END_TEST

START_TEST(packets_keep_their_bounds)
{
    static const DWORD lengths[] = {2, 0, LIMIT_PACKET_BYTES, LIMIT_PACKET_BYTES + 1, sizeof bytes, 3};
    AUTO_CLOSE_WIN32 HANDLE raw = open_raw();
    struct accepted accepted;

    WaitForSingleObject(handle_to_win32(listener.fd), INFINITE);
    ASSERT_OK(listener_accept(&listener, &accepted, &error));
    memset(bytes, 0, sizeof bytes);
    for (size_t i = 0, length; i < sizeof lengths / sizeof *lengths; i++) {
        ck_assert(WriteFile(raw, bytes, lengths[i], &(DWORD){0}, NULL));
        ck_assert_int_eq(receive(accepted.fd, &length, NULL), PACKET_DONE);
        ck_assert_uint_eq(length, lengths[i]);
    }
    socket_close(&accepted.fd);
}
END_TEST

START_TEST(the_last_packet_outlives_its_sender)
{
    size_t length;

    ck_assert_int_eq(packet_send(server, "bye", 3, OS_NO_HANDLE), PACKET_DONE);
    socket_close(&server);
    ck_assert_int_eq(receive(client, &length, NULL), PACKET_DONE);
    ck_assert_mem_eq(bytes, "bye", 3);
    ck_assert_int_eq(receive(client, &length, NULL), PACKET_CLOSED);
}
END_TEST

static void *fill_pipe(void *sent)
{
    static unsigned packet[LIMIT_PACKET_BYTES / sizeof(unsigned)];

    while (packet_send(client, packet, sizeof packet, OS_NO_HANDLE) == PACKET_DONE)
        *(unsigned *)sent = ++packet[0];
    return NULL;
}

START_TEST(a_full_pipe_loses_nothing_though_the_sender_thread_ends)
{
    unsigned sent = 0;
    pthread_t thread;
    size_t length;

    ck_assert_int_eq(pthread_create(&thread, NULL, fill_pipe, &sent), 0);
    pthread_join(thread, NULL);
    ck_assert_uint_gt(sent, 1);
    for (unsigned i = 0; i < sent; i++) {
        while (packet_receive(server, bytes, sizeof bytes, &length, NULL) == PACKET_WOULD_BLOCK)
            socket_wait(client, clock_ns() + NS_PER_MS);
        ck_assert_mem_eq(bytes, &i, sizeof i);
    }
}
END_TEST

static attnd_status check_received(HANDLE handle)
{
    struct packet_handles handles;
    uint64_t size;
    size_t length;

    ck_assert_int_eq(packet_send(client, "x", 1, handle_from_win32(handle)), PACKET_DONE);
    ck_assert_int_eq(receive(server, &length, &handles), PACKET_DONE);
    ck_assert(length == 1 && bytes[0] == 'x');
    if (handles.why_lost)
        return ATTND_LOST;
    ck_assert_uint_eq(handles.count, 1);

    const attnd_status status = shm_check(handles.list[0], &size, NULL);
    os_close(&handles.list[0]);
    CloseHandle(handle);
    return status;
}

static HANDLE new_section(DWORD kind)
{
    return CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE | kind, 0, 5000, NULL);
}

START_TEST(only_a_committed_section_is_shared_memory)
{
    ck_assert_int_eq(check_received(new_section(SEC_COMMIT)), ATTND_OK);
    ck_assert_int_eq(check_received(new_section(SEC_RESERVE)), ATTND_INVALID);
    ck_assert_int_eq(check_received(CreateEventW(NULL, FALSE, FALSE, NULL)), ATTND_INVALID);
    ck_assert_int_eq(check_received(handle_to_win32(0x7770)), ATTND_LOST);
}
END_TEST

START_TEST(a_listener_that_is_shut_is_no_daemon)
{
    os_socket late;

    ck_assert(listener_shut(&listener));
    ck_assert_int_eq(socket_connect(&listener.address, &late, NULL), ATTND_NO_DAEMON);
}
END_TEST

static void *connect_to_daemon(void *connection)
{
    return attnd_connect(NULL, connection, NULL) == ATTND_OK ? connection : NULL;
}

START_TEST(a_client_outlives_the_thread_that_connected)
{
    attnd_client *connection;
    attnd_buffer *buffer;
    pthread_t thread;
    void *result;

    ck_assert_int_eq(pthread_create(&thread, NULL, connect_to_daemon, &connection), 0);
    pthread_join(thread, &result);
    ck_assert_ptr_nonnull(result);
    ASSERT_OK(attnd_buffer_new(connection, 100, &buffer, &error));
    attnd_disconnect(connection);
}
END_TEST

START_TEST(descriptors_are_refused_by_name)
{
    const attnd_import import = {
        .size = sizeof import, .ipc_handle = bytes, .bytes = 1, .pci_address = "cpu"};
    attnd_error refusal = ATTND_ERROR_INIT;
    attnd_client *connection;
    attnd_buffer *buffer;
    int fd;

    ASSERT_OK(attnd_connect(NULL, &connection, &error));
    ck_assert_int_eq(attnd_poll_fd(connection, &fd, &refusal), ATTND_UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(refusal.message, "attnd_poll_fd: Windows"));
    ck_assert_int_eq(attnd_buffer_from_memfd(connection, 3, &buffer, &refusal), ATTND_UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(refusal.message, "fd: Windows"));
    ck_assert_int_eq(attnd_buffer_import(connection, &import, &buffer, &refusal), ATTND_UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(refusal.message, "buffer_import: "));
    attnd_disconnect(connection);
}
END_TEST

int main(void)
{
    Suite *suite = suite_create("pipe");
    TCase *cases = tcase_create("pipe");

    tcase_add_checked_fixture(cases, set_up, tear_down);
    tcase_add_test(cases, the_rules_admit_only_this_user);
    tcase_add_test(cases, a_client_refuses_a_pipe_of_another_owner);
    tcase_add_test(cases, packets_keep_their_bounds);
    tcase_add_test(cases, the_last_packet_outlives_its_sender);
    tcase_add_test(cases, a_full_pipe_loses_nothing_though_the_sender_thread_ends);
    tcase_add_test(cases, only_a_committed_section_is_shared_memory);
    tcase_add_test(cases, a_listener_that_is_shut_is_no_daemon);
    tcase_add_test(cases, a_client_outlives_the_thread_that_connected);
    tcase_add_test(cases, descriptors_are_refused_by_name);
    suite_add_tcase(suite, cases);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);

    const bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
