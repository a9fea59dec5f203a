/* Bad input on the wire gets an error that names the field, and the daemon goes on serving. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "tests/support/raw.h"
#include "tests/support/sample.h"

static struct daemon server;
static struct raw raw;
static unsigned fds_at_rest;

static void start(void)
{
    daemon_start(&server, NULL);
    fds_at_rest = process_count_fds(server.pid);
    raw_connect(&raw, server.socket);
}

/* Another client is still served, and once all have gone the daemon holds nothing of theirs. */
static void finish(void)
{
    attnd_client *client = daemon_connect(&server);
    struct sample sample;

    raw_close(&raw);
    sample_init(&sample, client, 5, 9);
    sample_run(&sample, client);
    sample_destroy(&sample);
    ASSERT_EVENTUALLY(status_number(client, "users.0.held.handles") ==
                      2); /* a queue, and the report's buffer */
    attnd_disconnect(client);
    ASSERT_EVENTUALLY(process_count_fds(server.pid) == fds_at_rest);
    daemon_stop(&server);
}

START_TEST(hello_describes_the_daemon)
{
    start();
    ck_assert_uint_eq(raw_result(&raw, "version"), 1);
    ck_assert(
        wire_is_string(wire_find(wire_find(raw.reply.results, "devices")->via.array.ptr, "name"), "cpu"));
    ck_assert_uint_eq(wire_find(wire_find(raw.reply.results, "limits"), "packet_bytes")->via.u64, 65536);
    ASSERT_FAILS(raw_call(&raw, &error, "hello", "{'version': 1}"), ATTND_PROTOCOL, "only once");
    raw_close(&raw);

    raw_open(&raw, server.socket);
    ASSERT_FAILS(raw_call(&raw, &error, "sync", "{}"), ATTND_PROTOCOL, "the first must be hello");
    ASSERT_FAILS(raw_call(&raw, &error, "hello", "{}"), ATTND_INVALID, "version: is missing");
    ASSERT_FAILS(raw_call(&raw, &error, "hello", "{'version': 1, 'device': 'hip:3'}"), ATTND_NOT_FOUND,
                 "it serves cpu");
    ASSERT_OK(raw_call(&raw, &error, "hello", "{'version': 99}"));
    ck_assert_uint_eq(raw_result(&raw, "version"), 1);
    finish();
}
END_TEST

START_TEST(malformed_packets_are_answered)
{
#define PACKET(bytes) bytes, sizeof(bytes) - 1
    static const struct {
        const char *bytes;
        size_t length;
        const char *text;
    } packets[] = {
        {PACKET(""), "ends inside"},
        {PACKET("\xc1"), "not msgpack"},
        {PACKET("\x94\x00\x01"), "ends inside"},
        {PACKET("\xdd\xff\xff\xff\xff"), "ends inside"},
        {PACKET("\xdf\xff\xff\xff\xff"), "ends inside"},
        {PACKET("\xdb\xff\xff\xff\xff"), "ends inside"},
        {PACKET("\xdc\xff"), "ends inside"},
        {PACKET("\x91\x91\x91\x91\x91\x91\x91\x91\x91\x00"), "nests more than 8"},
        {PACKET("\x00\x00"), "1 bytes after"},
        {PACKET("\x80"), "a request must be"},
        {PACKET("\x94\x01\x01\xc0\xc0"), "a request must be"},
        {PACKET("\x94\x00\xff\xa4sync\x91\x80"), "a request must be"},
        {PACKET("\x94\x00\x01\x07\x91\x80"), "verb: must be a string"},
        {PACKET("\x94\x00\x01\xa4sync\x80"), "arguments: must be"},
        {PACKET("\x94\x00\x01\xa4sync\x90"), "arguments: must be"},
    };
    static const char oversized[LIMIT_PACKET_BYTES + 1];

    start();
    for (size_t i = 0; i < ARRAY_SIZE(packets); i++) {
        raw_send_bytes(&raw, packets[i].bytes, packets[i].length, NULL, 0);
        ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, packets[i].text);
    }
    raw_send_bytes(&raw, oversized, sizeof oversized, NULL, 0);
    ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, "has 65537 bytes, and the limit is 65536");
    raw_send_bytes(&raw, PACKET("\x94\x00\x01\xa4sync\x91\x82\xa5queue\x00\xa5queue\x00"), NULL, 0);
    ASSERT_FAILS(raw_receive(&raw, &error), ATTND_INVALID, "queue: is given twice");
    ASSERT_FAILS(raw_call(&raw, &error, "fly", "{}"), ATTND_UNSUPPORTED, "has no \"fly\"");
    ck_assert_uint_eq(raw.reply.id, raw.last_id);
    ASSERT_OK(raw_call(&raw, &error, "sync", "{}"));
    finish();
}
END_TEST

START_TEST(stray_descriptors_are_closed)
{
    static const char oversized[LIMIT_PACKET_BYTES + 1];
    int fds[200];

    start();
    fds[0] = open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (size_t i = 1; i < ARRAY_SIZE(fds); i++)
        fds[i] = fds[0];
    raw_send_bytes(&raw, "", 0, fds, ARRAY_SIZE(fds));
    ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, "packet");
    raw_send_bytes(&raw, oversized, sizeof oversized, fds, 3);
    ASSERT_FAILS(raw_receive(&raw, &error), ATTND_PROTOCOL, "packet");
    raw.fd = fds[0];
    ASSERT_FAILS(raw_call(&raw, &error, "sync", "{}"), ATTND_PROTOCOL, "fd: sync takes no descriptor");
    /* The connection's own are left: its socket and its process. */
    ASSERT_EVENTUALLY(process_count_fds(server.pid) == fds_at_rest + 2);
    finish();
}
END_TEST

static void expect_refused(int fd, const char *text)
{
    ck_assert_int_ge(fd, 0);
    raw.fd = fd;
    ASSERT_FAILS(raw_call(&raw, &error, "buffer_share", "{}"), ATTND_INVALID, text);
    close(fd);
}

static int make_memfd(off_t bytes, int seals)
{
    int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    ck_assert(fd >= 0 && ftruncate(fd, bytes) == 0 && fcntl(fd, F_ADD_SEALS, seals) == 0);
    return fd;
}

START_TEST(only_sealed_memfds_are_mapped)
{
    start();
    ASSERT_FAILS(raw_call(&raw, &error, "buffer_share", "{}"), ATTND_INVALID, "fd: is missing");
    expect_refused(make_memfd(4096, 0), "fd: the memfd is not sealed");
    expect_refused(make_memfd(4096, F_SEAL_GROW), "fd: the memfd is not sealed");
    expect_refused(make_memfd(0, F_SEAL_SHRINK), "fd: the memfd is empty");
    expect_refused(make_memfd(4096, F_SEAL_SHRINK | F_SEAL_WRITE), "fd: the memfd must be writable");
    expect_refused(open("/dev/zero", O_RDWR | O_CLOEXEC), "fd: is not a memfd");
    expect_refused(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "fd: is not a memfd");
    finish();
}
END_TEST

/* A forward op of four [1, 2, 1, 8] fp16 tensors in one buffer, with q's fields and more arguments as given.
 */
static attnd_status forward(unsigned long long buffer, const char *q, const char *more, attnd_error *error)
{
#define TENSOR "{'buffer': %llu, 'dtype': 'fp16', 'shape': [1, 2, 1, 8]"
    return raw_call(&raw, error, "forward",
                    "{'q': " TENSOR "%s}, 'k': " TENSOR "}, 'v': " TENSOR "}, 'out': " TENSOR
                    ", 'offset': 32}%s}",
                    buffer, q, buffer, buffer, buffer, more);
}

START_TEST(tensors_stay_inside_their_buffers)
{
    static const char *const cases[][2] = {
        {", 'offset': 34", "q: runs outside its buffer: it spans bytes 34 to 66 of 64"},
        {", 'offset': 66", "q: offset is 66 but its buffer has 64 bytes"},
        {", 'offset': 9223372036854775806", "q: offset is"},
        {", 'offset': -2", "q: offset must be"},
        {", 'offset': 1", "q: is not aligned"},
        {", 'strides': [0, -8, 0, 1]", "q: runs outside its buffer: it spans bytes -16 to 16"},
        {", 'strides': [0, 25, 0, 1]", "q: runs outside its buffer"},
        {", 'strides': [0, 4611686018427387904, 0, 1]", "q: axis 1, of length 2 and stride"},
        {", 'strides': [0, -9223372036854775808, 0, 1]", "overflows"},
        {", 'shape': [4294967296, 4294967296, 1, 8]", "overflows"},
        {", 'shape': [1, -2, 1, 8]", "q: axis 1 has length -2"},
        {", 'shape': [1, 1, 1, 1, 1, 1, 1, 1, 1]", "q: shape must be an array of at most 8"},
        {", 'strides': [1]", "q: strides must be an array of 4"},
        {", 'dtype': 'fp8'", "q: dtype must be one of \"fp16\""},
        {", 'colour': 1", "q: each key must come once"},
    };

    start();

    unsigned long long buffer = raw_share(&raw, 64);
    ASSERT_OK(forward(buffer, "", "", &error));
    ASSERT_OK(forward(buffer, ", 'offset': 16, 'strides': [0, -8, 0, 1]", "", &error));
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        ASSERT_FAILS(forward(buffer, cases[i][0], "", &error), ATTND_INVALID, cases[i][1]);
    ASSERT_FAILS(forward(raw_share(&raw, 63), "", "", &error), ATTND_INVALID, "out: runs outside its buffer");
    finish();
}
END_TEST

START_TEST(arguments_are_honoured_or_refused)
{
    start();

    unsigned long long buffer = raw_share(&raw, 64);
    ASSERT_OK(forward(buffer, "", ", 'scale': 1, 'bias': null, 'layout': 'bshd'", &error));
    ASSERT_FAILS(forward(buffer, "", ", 'rotary': true", &error), ATTND_UNSUPPORTED,
                 "rotary: forward does not take it");
    ASSERT_FAILS(forward(buffer, "", ", 'dq': 1", &error), ATTND_UNSUPPORTED, "dq: forward does not take it");
    ASSERT_FAILS(forward(buffer, "", ", 'causal': 1", &error), ATTND_INVALID,
                 "causal: must be true or false");
    ASSERT_FAILS(forward(buffer, "", ", 'scale': 1e300", &error), ATTND_INVALID, "scale: is inf");
    ASSERT_FAILS(forward(buffer, "", ", 'layout': 'sbhd'", &error), ATTND_INVALID, "layout: must be one of");
    ASSERT_FAILS(forward(buffer, "", ", 'sequences': []", &error), ATTND_INVALID,
                 "sequences: must be an array");
    ASSERT_FAILS(raw_call(&raw, &error, "forward", "{}"), ATTND_INVALID, "q: is missing");
    ASSERT_FAILS(raw_call(&raw, &error, "check", "{'verb': 'free', 'op': {}}"), ATTND_INVALID,
                 "free is not an op");
    ASSERT_FAILS(raw_call(&raw, &error, "queue_new", "{'device': '%040d'}", 0), ATTND_INVALID,
                 "device: has 40 bytes");
    finish();
}
END_TEST

START_TEST(an_append_that_cannot_be_read_fails_its_followers)
{
    static const char *const faults[][2] = {
        {"'rope': 1,", ""}, {"'q': {'buffer': 9999},", ""}, {"", "9999,"}};
    char rows[128];

    start();
    snprintf(rows, sizeof rows, "{'buffer': %llu, 'dtype': 'fp32', 'shape': [1, 1, 1, 8]}",
             raw_share(&raw, 4096));
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
        ASSERT_OK(raw_call(&raw, &error, "sequence_new",
                           "{'dtype': 'fp32', 'layers': 1, 'kv_heads': 1, 'head_dim': 8}"));

        unsigned long long sequence = raw_result(&raw, "handle");
        ck_assert_int_ne(raw_call(&raw, NULL, "forward", "{%s 'sequences': [%s %llu], 'k_new': %s}",
                                  faults[i][0], faults[i][1], sequence, rows),
                         ATTND_OK);
#define APPEND(chained)                                                                                 \
    raw_call(&raw, &error, "append",                                                                    \
             "{'sequences': [%llu], 'k_new': %s, 'v_new': %s, 'chained': " chained "}", sequence, rows, \
             rows)
        ASSERT_FAILS(APPEND("[true]"), ATTND_DEPENDENCY, "an append ahead");
        ASSERT_FAILS(APPEND("true"), ATTND_INVALID, "chained: must be an array");
        ASSERT_FAILS(APPEND("[true, true]"), ATTND_INVALID, "chained: has 2 entries");
        ASSERT_OK(APPEND("[false]"));
#undef APPEND
    }
    finish();
}
END_TEST

START_TEST(handles_belong_to_their_connection)
{
    static struct raw other;

    start();
    raw_connect(&other, server.socket);

    unsigned long long theirs = raw_share(&other, 64), own = raw_share(&raw, 64);
    ASSERT_FAILS(forward(theirs, "", "", &error), ATTND_NOT_FOUND, "q: this connection has no buffer");
    ASSERT_FAILS(raw_call(&raw, &error, "free", "{'handle': %llu}", theirs), ATTND_NOT_FOUND, "handle:");
    ASSERT_FAILS(raw_call(&raw, &error, "sync", "{'queue': %llu}", own), ATTND_NOT_FOUND,
                 "queue: this connection has no queue");
    ASSERT_OK(raw_call(&raw, &error, "free", "{'handle': %llu}", own));
    ASSERT_FAILS(forward(own, "", "", &error), ATTND_NOT_FOUND, "q: this connection has no buffer");
    ASSERT_OK(raw_call(&other, &error, "free", "{'handle': %llu}", theirs));
    raw_close(&other);
    finish();
}
END_TEST

START_TEST(a_peer_that_does_not_read_is_not_read)
{
    static const char request[] = "\x94\x00\x01\xa4sync\x91\x80";
    struct timeval patience = {.tv_usec = 300000};
    unsigned sent = 0;

    start();
    ck_assert_int_eq(setsockopt(raw.socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience), 0);
    while (sent < 100000 && send(raw.socket, request, sizeof request - 1, 0) > 0)
        sent++;
    ck_assert_uint_lt(sent, 100000);

    attnd_client *client = daemon_connect(&server);
    ASSERT_OK(attnd_queue_sync(client, NULL, &error));
    attnd_disconnect(client);
    for (; sent > 0; sent--)
        ASSERT_OK(raw_receive(&raw, &error));
    finish();
}
END_TEST

START_TEST(a_client_is_killed_in_mid_request)
{
    start();

    pid_t victim = process_fork((uid_t)-1);
    if (victim == 0) {
        attnd_client *client = daemon_connect(&server);
        struct sample sample;
        attnd_buffer *on_device;

        ASSERT_OK(attnd_buffer_new_device(client, NULL, MIB, &on_device, &error));
        sample_init_endless(&sample, client);
        attnd_run(client, &sample.op, NULL, NULL);
        _exit(EXIT_FAILURE);
    }

    attnd_client *client = daemon_connect(&server);
    ASSERT_EVENTUALLY(status_number(client, "devices.0.device_ns") > 0);
    ck_assert_uint_ge(status_number(client, "devices.0.used_bytes"), MIB);
    kill(victim, SIGKILL);
    ASSERT_EVENTUALLY(status_number(client, "devices.0.used_bytes") == 0);
    ASSERT_EVENTUALLY(status_number(client, "devices.0.in_flight") == 0);
    attnd_disconnect(client);
    finish();
}
END_TEST

int main(void)
{
    return harness_run(
        "protocol", (const TTest *[]){
                        hello_describes_the_daemon, malformed_packets_are_answered,
                        stray_descriptors_are_closed, only_sealed_memfds_are_mapped,
                        tensors_stay_inside_their_buffers, arguments_are_honoured_or_refused,
                        an_append_that_cannot_be_read_fails_its_followers, handles_belong_to_their_connection,
                        a_peer_that_does_not_read_is_not_read, a_client_is_killed_in_mid_request, NULL});
}
