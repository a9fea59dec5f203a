/* libattnd: fused attention, computed by the attnd daemon on memory that it shares with this process.
 *
 * A call returns ATTND_OK or the reason why not, and explains in `error`, which may be NULL. Any thread may
 * use a client and what was made from it at any time, short of using an object while it is being freed. The
 * library starts no thread, handles no signal and prints nothing.
 *
 * If the daemon restarts, calls that were under way return ATTND_INTERRUPTED and the next call reconnects.
 * Host buffers, queues and prepared ops carry over. Device buffers and sequences return ATTND_LOST. */
#ifndef ATTND_H
#define ATTND_H

#include "attnd_op.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
ATTND_API const char *attnd_version(void);

/* A status as one word, such as "invalid". */
ATTND_API const char *attnd_status_name(attnd_status status);

/* "fp16", "bool" and so on, and the bytes of one element; NULL and 0 for no dtype. */
ATTND_API const char *attnd_dtype_name(attnd_dtype dtype);
ATTND_API size_t attnd_dtype_size(attnd_dtype dtype);

/* ---- Connections ---- */

typedef struct attnd_client attnd_client;

typedef enum attnd_priority {
    ATTND_BULK = 0,
    ATTND_INTERACTIVE = 1, /* goes ahead of bulk work, within its user's share of the device */
} attnd_priority;

typedef struct attnd_options {
    uint32_t size;
    attnd_priority priority; /* of the first queue */
    const char *device;      /* of the first queue: "cpu", "hip:1" or a PCI address; NULL: the least loaded */
    const char *socket;      /* NULL: see attnd_socket_path() */
    const char *name;        /* shown by attnctl top; NULL: the program's */

    /* NULL: a call waits for the daemon for as long as it takes. Otherwise the waiting thread calls this
     * every 50 ms, with no lock held, and false makes the call give up with ATTND_CANCELLED. The client stays
     * usable. An op is then cancelled, as by attnd_abandon(), and any other request may yet take effect. */
    bool (*keep_waiting)(void *context, uint64_t waited_ns);
    void *context;

    bool reports_only; /* for attnd_inspect() alone; the daemon then admits a user who is at a quota */
} attnd_options;

/* Writes the socket that a client uses by default: $ATTND_SOCKET, else attnd/attnd.sock under
 * $XDG_RUNTIME_DIR if there is one, else under /run. On Windows the last two are the user's own pipe. */
ATTND_API attnd_status attnd_socket_path(char *path, size_t capacity, attnd_error *error);

/* `options` may be NULL. After fork(), a child may only disconnect a client that it inherited, which is safe
 * whatever the parent's threads were doing. */
ATTND_API attnd_status attnd_connect(const attnd_options *options, attnd_client **client, attnd_error *error);

/* Frees the client and everything made from it, shared memory included. NULL is allowed, here and in every
 * function that frees. */
ATTND_API void attnd_disconnect(attnd_client *client);

/* Describes the daemon's devices, from index 0 until ATTND_NOT_FOUND. */
ATTND_API attnd_status attnd_get_device(attnd_client *client, uint32_t index, attnd_device *device,
                                        attnd_error *error);

/* One of the limits in docs/protocol.md, such as "head_dim" or "device_bytes". */
ATTND_API attnd_status attnd_get_limit(attnd_client *client, const char *name, uint64_t *value,
                                       attnd_error *error);

/* Whether the daemon has one of the features in docs/protocol.md, such as "backward". */
ATTND_API bool attnd_has_feature(attnd_client *client, const char *name);

/* Fetches the report "status" or "trace" as one msgpack map (docs/protocol.md). The caller gives it to
 * attnd_report_free(). On Linux, free() does as well. */
ATTND_API attnd_status attnd_inspect(attnd_client *client, const char *report, void **msgpack, size_t *bytes,
                                     attnd_error *error);
ATTND_API void attnd_report_free(void *msgpack);

/* ---- Queues ---- */

/* Ops on one queue take effect in the order submitted; different queues run side by side. Wherever a queue
 * is asked for, NULL is the connection's first. `device` is as in attnd_options. */
ATTND_API attnd_status attnd_queue_new(attnd_client *client, const char *device, attnd_priority priority,
                                       attnd_queue **queue, attnd_error *error);

/* Ops that are already on the queue still run. */
ATTND_API void attnd_queue_free(attnd_queue *queue);

ATTND_API attnd_status attnd_queue_device(attnd_client *client, const attnd_queue *queue,
                                          attnd_device *device, attnd_error *error);

/* Returns when every op submitted to the queue so far has ended. */
ATTND_API attnd_status attnd_queue_sync(attnd_client *client, attnd_queue *queue, attnd_error *error);

/* ---- Memory ---- */

/* Zeroed memory that this process and the daemon share. */
ATTND_API attnd_status attnd_buffer_new(attnd_client *client, uint64_t bytes, attnd_buffer **buffer,
                                        attnd_error *error);

/* Shares a memfd that the caller made and sealed with F_SEAL_SHRINK. The caller keeps `fd`.
 * Windows refuses this, attnd_buffer_import() and attnd_poll_fd(). */
ATTND_API attnd_status attnd_buffer_from_memfd(attnd_client *client, int fd, attnd_buffer **buffer,
                                               attnd_error *error);

/* Zeroed memory on the queue's device, filled and read by ATTND_COPY. */
ATTND_API attnd_status attnd_buffer_new_device(attnd_client *client, attnd_queue *queue, uint64_t bytes,
                                               attnd_buffer **buffer, attnd_error *error);

/* A GPU allocation of the caller's, exported by HIP or CUDA. */
typedef struct attnd_import {
    uint32_t size;
    int fd;                  /* from hipMemExportToShareableHandle or its CUDA twin; the caller keeps it */
    const void *ipc_handle;  /* or else the 64 bytes from hipIpcGetMemHandle or its CUDA twin */
    uint64_t bytes;          /* of the whole allocation */
    const char *pci_address; /* the card that holds it */
} attnd_import;

ATTND_API attnd_status attnd_buffer_import(attnd_client *client, const attnd_import *import,
                                           attnd_buffer **buffer, attnd_error *error);

/* A host buffer's memory; NULL for the other kinds. */
ATTND_API void *attnd_buffer_data(const attnd_buffer *buffer);
ATTND_API uint64_t attnd_buffer_size(const attnd_buffer *buffer);

/* Ops that were submitted with the buffer still run: the daemon keeps it until they end. */
ATTND_API void attnd_buffer_free(attnd_buffer *buffer);

/* Gives a described tensor a new host buffer of its own, and sets its buffer, offset and data. */
ATTND_API attnd_status attnd_tensor_alloc(attnd_client *client, attnd_tensor *tensor, attnd_error *error);

/* Likewise on the queue's device; data becomes NULL. */
ATTND_API attnd_status attnd_tensor_alloc_device(attnd_client *client, attnd_queue *queue,
                                                 attnd_tensor *tensor, attnd_error *error);

/* ---- Running ops ---- */

typedef struct attnd_result {
    uint32_t size;
    uint32_t batch;     /* how many requests shared the launch, this one included */
    uint64_t queued_ns; /* waiting for the device */
    uint64_t
        device_ns; /* on it: by the device's own clock with `profile`, else this op's share by the host's */
} attnd_result;

/* Runs an op and waits for it. Tensors in plain memory are copied in and out; those in buffers are not.
 * `result` may be NULL, here and below. */
ATTND_API attnd_status attnd_run(attnd_client *client, const attnd_op *op, attnd_result *result,
                                 attnd_error *error);

/* Says whether the op would run on its queue's device, and if not why. It computes nothing, and the
 * tensors need no memory. */
ATTND_API attnd_status attnd_check(attnd_client *client, const attnd_op *op, attnd_error *error);

typedef struct attnd_request attnd_request;

/* Starts an op whose tensors all lie in buffers. The structs may go once this returns; the tensors' memory
 * must be left alone until the request ends. */
ATTND_API attnd_status attnd_submit(attnd_client *client, const attnd_op *op, attnd_request **request,
                                    attnd_error *error);

/* Returns the op's status and frees the request, or returns ATTND_PENDING after `timeout_ms` and keeps it.
 * A negative timeout waits until `keep_waiting` says otherwise. A `result` whose size is not set is left
 * alone. */
ATTND_API attnd_status attnd_wait(attnd_request *request, int timeout_ms, attnd_result *result,
                                  attnd_error *error);

/* Asks the daemon to give the op up; it must still be waited for. A cancelled op's outputs are undefined. */
ATTND_API void attnd_cancel(attnd_request *request);

/* Cancels the op and frees the request without waiting. The daemon may write the outputs until a later call
 * on the op's queue has returned, and an append may or may not take effect. */
ATTND_API void attnd_abandon(attnd_request *request);

/* For event loops: a descriptor that polls readable when attnd_finished() may have a request to give. It
 * stays the same for the client's life. Do not read or close it. */
ATTND_API attnd_status attnd_poll_fd(attnd_client *client, int *fd, attnd_error *error);

/* A submitted request that has ended and has not been waited for, or NULL. It blocks only while another
 * thread is reconnecting, as every call does. */
ATTND_API attnd_request *attnd_finished(attnd_client *client);

/* An op that the daemon has validated once and runs again on a signal through shared memory: the cheapest
 * way to repeat a small op, such as a decode step, with new values in the same tensors. Its queue,
 * buffers and sequences must not be freed before its last run. */
typedef struct attnd_prepared attnd_prepared;

ATTND_API attnd_status attnd_prepare(attnd_client *client, const attnd_op *op, attnd_prepared **prepared,
                                     attnd_error *error);

/* Runs it on its queue and waits. One thread at a time. */
ATTND_API attnd_status attnd_prepared_run(attnd_prepared *prepared, attnd_result *result, attnd_error *error);
ATTND_API void attnd_prepared_free(attnd_prepared *prepared);

/* ---- KV caches ---- */

typedef struct attnd_sequence_shape {
    uint32_t size;
    attnd_dtype dtype; /* as stored; fp32 ops may use a 16-bit sequence, and any op an 8-bit one */
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t head_dim_v; /* 0: head_dim */
} attnd_sequence_shape;

/* An empty sequence. It belongs to its queue: ops that use it go there, and the calls below take effect in
 * order with them. */
ATTND_API attnd_status attnd_sequence_new(attnd_client *client, attnd_queue *queue,
                                          const attnd_sequence_shape *shape, attnd_sequence **sequence,
                                          attnd_error *error);

/* A copy on the same queue, which shares its pages until either side writes to one. */
ATTND_API attnd_status attnd_sequence_fork(attnd_sequence *sequence, attnd_sequence **fork,
                                           attnd_error *error);

/* Lets this user's other processes fork the sequence as it is now. The name lasts until the sequence is
 * freed; the forks outlive it. */
ATTND_API attnd_status attnd_sequence_publish(attnd_sequence *sequence, const char *name, attnd_error *error);

/* Forks what was published under `name` onto a queue of the same device. */
ATTND_API attnd_status attnd_sequence_open(attnd_client *client, attnd_queue *queue, const char *name,
                                           attnd_sequence **sequence, attnd_error *error);

/* Shortens every layer to at most `length` tokens. */
ATTND_API attnd_status attnd_sequence_truncate(attnd_sequence *sequence, int64_t length, attnd_error *error);

ATTND_API attnd_status attnd_sequence_length(attnd_sequence *sequence, uint32_t layer, int64_t *length,
                                             attnd_error *error);
ATTND_API void attnd_sequence_get_shape(const attnd_sequence *sequence, attnd_sequence_shape *shape);
ATTND_API void attnd_sequence_get_layout(const attnd_sequence *sequence, attnd_page_layout *layout);
ATTND_API void attnd_sequence_free(attnd_sequence *sequence);

/* ---- Prefixes, found by their tokens (docs/sharing.md) ---- */

typedef struct attnd_model {
    uint32_t size;
    /* A cryptographic hash of all that decides K and V, but for the tokens and the sequence's shape. */
    uint8_t digest[ATTND_DIGEST_BYTES];
    const char *name; /* for reports; may be NULL */
    int64_t window;   /* 0, or how many of its last tokens a sequence needs, as in a sliding-window layer */
} attnd_model;

/* A new sequence that holds the longest prefix of `tokens` that this user has sealed for the model. Its
 * `length` is a multiple of ATTND_PAGE_TOKENS. It is like any other sequence, and it and its forks also take
 * the calls below. */
ATTND_API attnd_status attnd_sequence_match(attnd_client *client, attnd_queue *queue,
                                            const attnd_sequence_shape *shape, const attnd_model *model,
                                            const int64_t *tokens, int64_t count, attnd_sequence **sequence,
                                            int64_t *length, attnd_error *error);

/* Lets the caller write the sequence's next tokens, up to `length`, until it seals, truncates or appends by
 * an op. `pages` is NULL, or gets the place of every page up to there: [ceil(length / 64)][layers]. */
ATTND_API attnd_status attnd_sequence_reserve(attnd_sequence *sequence, int64_t length, attnd_page *pages,
                                              attnd_error *error);

/* Says that the first `length` tokens are written. `tokens` are the first `count` of those, whose full pages
 * later matches can then find. The caller's kernels on the sequence must have ended, and it reserves again
 * before it launches more: a page that the daemon had already is replaced by that one. */
ATTND_API attnd_status attnd_sequence_seal(attnd_sequence *sequence, int64_t length, const int64_t *tokens,
                                           int64_t count, attnd_error *error);

/* These copy `count` pages of every layer, from page `first` on, to or from a host buffer that holds them as
 * [count][layers][a page]. Only pages that are reserved can be written. */
ATTND_API attnd_status attnd_sequence_read(attnd_sequence *sequence, int64_t first, int64_t count,
                                           attnd_buffer *buffer, uint64_t offset, attnd_error *error);
ATTND_API attnd_status attnd_sequence_write(attnd_sequence *sequence, int64_t first, int64_t count,
                                            attnd_buffer *buffer, uint64_t offset, attnd_error *error);

/* Opens the slab of one of the sequence's pages, for attnd_direct_map(). It serves every sequence that has
 * pages in it, and stays valid if the daemon dies. After ATTND_UNSUPPORTED, as on Windows, copy the pages
 * instead. */
ATTND_API attnd_status attnd_slab_open(attnd_sequence *sequence, uint64_t id, attnd_slab **slab,
                                       attnd_error *error);

/* Unmap it first. The daemon cannot free a slab that is open. If a client disconnects with one open, the
 * daemon keeps it and the client's sequences until the process ends. */
ATTND_API void attnd_slab_close(attnd_slab *slab);

/* Forgets this user's prefixes in every tier: those of the model with that digest, or with NULL all.
 * Sequences keep their pages. */
ATTND_API attnd_status attnd_cache_drop(attnd_client *client, const uint8_t *digest, attnd_error *error);

#ifdef __cplusplus
}
#endif

#endif
