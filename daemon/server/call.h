/* A call is one request, from its packet to its reply. It holds all that the reply needs, so accepting one
 * reserves memory for the reply. It belongs to the main thread, but for its task while that is posted. */
#pragma once

#include "daemon/engine/op_task.h"
#include "daemon/engine/queue.h"
#include "daemon/kv/match.h"
#include "daemon/kv/page_transfer.h"
#include "daemon/server/peer.h"

#define CALL_MAX_HELD 2

struct call {
    struct list link; /* in its peer's calls, then in its replies */
    struct peer *peer;
    uint32_t id;
    bool is_notification;
    enum verb verb;
    struct arguments arguments;
    struct results results;
    os_handle fd; /* that came with it, if any */
    struct charge request, fd_charge;

    struct task task;      /* its error is the call's */
    struct op_task *op;    /* posted in place of `task`, if there is one */
    struct worker *worker; /* that has it */
    pthread_t thread;      /* that has it instead, after call_spawn() */

    struct object *held[CALL_MAX_HELD]; /* references, dropped when it ends */
    struct sequence *sequence;          /* that it acts on, or forks */
    struct sequence_use use;            /* of `sequence`, by `task` */
    struct object *made;                /* gets a handle if the call succeeds */
    enum handle_kind made_kind;

    /* Of the verbs on prefixes. */
    struct buffer *buffer; /* that holds the tokens, the table or the pages */
    struct prompt prompt;
    union {
        struct kv_match match;
        struct page_transfer transfer;
        char *table;
        struct tier_job drop;
    };

    /* Runs on the main thread after the task has succeeded. */
    attnd_status (*then)(struct call *call, attnd_error *error);
};

/* A verb starts its call, and returns its outcome, or ATTND_PENDING if it has posted it. */
typedef attnd_status verb_function(struct call *call, attnd_error *error);

static inline struct call *call_of(struct task *task)
{
    return CONTAINER_OF(task, struct call, task);
}

/* NULL without memory. */
struct call *call_new(struct peer *peer);
void call_free(struct call *call);

/* Serves the server's incoming packet. It sets a descriptor that it takes to OS_NO_HANDLE. */
void call_start(struct call *call, size_t length, struct packet_handles *fds);

/* Posts the call's task, to run in its turn on `queue` or, with NULL, as soon as it reaches the worker. */
attnd_status call_post(struct call *call, struct worker *worker, struct queue *queue,
                       attnd_status (*run)(struct task *task));

/* Posts it to each worker in turn, until it fails. */
attnd_status call_post_to_all(struct call *call, attnd_status (*run)(struct task *task));

/* Runs the call's task on a thread of its own, for what may block for seconds. It cannot be cancelled. */
attnd_status call_spawn(struct call *call, attnd_status (*run)(struct task *task), attnd_error *error);

/* Posts the call's op. */
attnd_status call_post_op(struct call *call);

void call_cancel(struct call *call);

void call_hold(struct call *call, struct object *object);

/* Looks up a handle of the peer's, and holds the object. */
attnd_status call_get(struct call *call, const char *field, enum handle_kind kind, uint64_t id,
                      struct object **object, attnd_error *error);

/* The `queue` argument, or the peer's first. */
attnd_status call_get_queue(struct call *call, struct queue **queue, attnd_error *error);

/* Takes the caller's reference. */
void call_set_made(struct call *call, enum handle_kind kind, struct object *object);

void call_put_reply(const struct call *call, struct wire_writer *writer);

/* The descriptor that goes with the reply, which stays the daemon's; or OS_NO_HANDLE. */
os_handle call_reply_handle(const struct call *call);
