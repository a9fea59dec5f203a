/* The protocol's verbs, and the arguments and results of those that are not ops. docs/protocol.md says what
 * each means. Any thread. */
#pragma once

#include "proto/op/field.h"
#include "proto/op/handle.h"
#include "proto/op/limit.h"

enum verb {
    VERB_FORWARD = ATTND_FORWARD,
    VERB_BACKWARD = ATTND_BACKWARD,
    VERB_MERGE = ATTND_MERGE,
    VERB_DROPOUT_MASK = ATTND_DROPOUT_MASK,
    VERB_APPEND = ATTND_APPEND,
    VERB_COPY = ATTND_COPY,
    VERB_HELLO,
    VERB_CHECK,
    VERB_PREPARE,
    VERB_WAKE,
    VERB_CANCEL,
    VERB_SYNC,
    VERB_INSPECT,
    VERB_FREE,
    VERB_QUEUE_NEW,
    VERB_BUFFER_SHARE,
    VERB_BUFFER_NEW,
    VERB_BUFFER_IMPORT,
    VERB_SEQUENCE_NEW,
    VERB_SEQUENCE_FORK,
    VERB_SEQUENCE_PUBLISH,
    VERB_SEQUENCE_OPEN,
    VERB_SEQUENCE_TRUNCATE,
    VERB_SEQUENCE_LENGTH,
    VERB_SEQUENCE_MATCH,
    VERB_SEQUENCE_RESERVE,
    VERB_SEQUENCE_SEAL,
    VERB_SEQUENCE_READ,
    VERB_SEQUENCE_WRITE,
    VERB_SLAB_OPEN,
    VERB_CACHE_DROP,
    VERB_COUNT,
};

_Static_assert(VERB_COUNT <= 32, "a set of verbs has 32 bits");

#define VERB_BIT(name) (1U << VERB_##name)

extern const char *const verb_names[VERB_COUNT + 1];

static inline bool verb_is_op(enum verb verb)
{
    return verb <= VERB_COPY;
}

enum priority {
    PRIORITY_BULK,
    PRIORITY_INTERACTIVE,
};

extern const char *const priority_names[];

enum report {
    REPORT_STATUS,
    REPORT_TRACE,
};

extern const char *const report_names[];

#define IPC_HANDLE_BYTES 64

struct arguments {
    uint32_t version;
    char name[LIMIT_NAME_BYTES + 1];
    char device[32];
    enum priority priority;
    bool reports_only;
    enum report report;

    uint64_t handle, queue, buffer, sequence;
    uint32_t request;
    bool chained;

    uint64_t bytes;
    char pci_address[32];
    bool has_ipc_handle;
    unsigned char ipc_handle[IPC_HANDLE_BYTES];

    struct sequence_shape shape;
    int64_t length;
    uint32_t layer;

    bool has_digest;
    uint8_t digest[ATTND_DIGEST_BYTES];
    int64_t window, first, count;
    uint64_t offset, slab;

    enum verb verb; /* of the op in `op` */
    const struct msgpack_object *op;
};

extern const struct fields argument_fields;

/* Copies a string into an argument of that capacity, or says that it is missing or too long. */
attnd_status argument_set_string(const char *name, char *argument, size_t capacity, const char *value,
                                 attnd_error *error);

struct results {
    uint64_t handle;
    uint32_t device; /* an index into hello's devices */
    uint64_t bytes;
    struct sequence_shape shape;
    attnd_page_layout layout;
    int64_t length;
    int fd; /* that came with slab_open's reply, or -1 */
    uint32_t batch;
    uint64_t queued_ns, device_ns;
};

extern const struct fields result_fields;

/* Of an attnd_device, as `hello` describes each. */
extern const struct fields device_fields;
