#include "tests/support/raw.h"

#include <errno.h>
#include <sys/socket.h>

#include "os/handle.h"
#include "os/linux/address.h"
#include "os/shm.h"
#include "proto/op/error.h"
#include "tests/support/json.h"

void raw_open(struct raw *raw, const char *path)
{
    struct socket_address own;

    raw->fd = -1;
    raw->last_id = 0;
    raw->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    ck_assert_int_ge(raw->socket, 0);
    ASSERT_OK(wire_parser_init(&raw->parser, &error));
    ASSERT_OK(socket_address_init(&own, path, &error));

    struct sockaddr_un address = address_to_linux(&own);
    ck_assert_int_eq(connect(raw->socket, (struct sockaddr *)&address, sizeof address), 0);
}

void raw_connect(struct raw *raw, const char *path)
{
    raw_open(raw, path);
    ASSERT_OK(raw_call(raw, &error, "hello", "{'version': 1}"));
}

void raw_close(struct raw *raw)
{
    os_close(&raw->socket);
    wire_parser_destroy(&raw->parser);
}

void raw_send_bytes(struct raw *raw, const void *data, size_t length, const int *fds, unsigned fd_count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(PACKET_MAX_HANDLES * sizeof(int))] = {0};
    struct iovec part = {(void *)data, length};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};

    if (fd_count > 0) {
        struct cmsghdr header = {CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};

        memcpy(control, &header, sizeof header);
        memcpy(control + CMSG_LEN(0), fds, fd_count * sizeof(int));
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    ck_assert_int_eq(sendmsg(raw->socket, &message, MSG_NOSIGNAL), length);
}

uint32_t raw_send(struct raw *raw, const char *verb, const char *format, ...)
{
    char text[4096], packet[4096];
    struct wire_writer writer;
    json_error_t fault;
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';

    json_t *message =
        json_pack("[i, I, s, [o]]", 0, (json_int_t)++raw->last_id, verb, json_loads(text, 0, &fault));
    ck_assert_msg(message, "%s in %s", fault.text, text);
    wire_writer_init(&writer, packet, sizeof packet);
    json_put(&writer, message);
    json_decref(message);
    raw_send_bytes(raw, packet, writer.length, &raw->fd, raw->fd >= 0);
    raw->fd = -1;
    return raw->last_id;
}

static void raw_parse(struct raw *raw, size_t length)
{
    msgpack_object message;

    ASSERT_OK(wire_parse(&raw->parser, raw->packet, length, &message, &error));
    ASSERT_OK(message_get_reply(&message, &raw->reply, &error));
}

attnd_status raw_receive(struct raw *raw, attnd_error *error)
{
    ssize_t length = recv(raw->socket, raw->packet, sizeof raw->packet, 0);

    /* A daemon that closes with our packets unread is reported ahead of what it had sent. */
    if (length < 0 && errno == ECONNRESET)
        length = recv(raw->socket, raw->packet, sizeof raw->packet, 0);
    if (length <= 0)
        return error_set(error, ATTND_INTERRUPTED, "the daemon hung up");
    raw_parse(raw, (size_t)length);
    return raw->reply.failure ? message_get_failure(raw->reply.failure, error) : ATTND_OK;
}

unsigned long long raw_result(const struct raw *raw, const char *key)
{
    const msgpack_object *value = wire_find(raw->reply.results, key);

    ck_assert_msg(value && value->type == MSGPACK_OBJECT_POSITIVE_INTEGER, "the reply has no %s", key);
    return value->via.u64;
}

unsigned long long raw_share(struct raw *raw, uint64_t bytes)
{
    AUTO_CLOSE int fd = -1;

    ASSERT_OK(shm_new(bytes, &fd, &error));
    raw->fd = fd;
    ASSERT_OK(raw_call(raw, &error, "buffer_share", "{}"));
    return raw_result(raw, "handle");
}
