/* A client that speaks the protocol without libattnd, and so can break it. Arguments are written as JSON,
 * with single quotes for double ones. Whatever goes wrong fails the test. */
#pragma once

#include "proto/op/limit.h"
#include "proto/wire/message.h"
#include "tests/support/harness.h"

struct raw {
    int socket;
    int fd; /* goes with the next request, if it is not -1 */
    uint32_t last_id;
    struct wire_parser parser;
    struct reply_message reply; /* the last; valid until the next */
    char packet[LIMIT_PACKET_BYTES];
};

/* raw_connect() also says hello. */
void raw_open(struct raw *raw, const char *path);
void raw_connect(struct raw *raw, const char *path);
void raw_close(struct raw *raw);

void raw_send_bytes(struct raw *raw, const void *data, size_t length, const int *fds, unsigned fd_count);

/* Returns the request's id. */
uint32_t raw_send(struct raw *raw, const char *verb, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Waits for the next reply and returns its status; ATTND_INTERRUPTED if the daemon hangs up instead. */
attnd_status raw_receive(struct raw *raw, attnd_error *error);

#define raw_call(raw, error, ...) (raw_send(raw, __VA_ARGS__), raw_receive(raw, error))

/* A number among the last reply's results. */
unsigned long long raw_result(const struct raw *raw, const char *key);

/* Shares a new sealed memfd of that size, and returns its handle. */
unsigned long long raw_share(struct raw *raw, uint64_t bytes);
