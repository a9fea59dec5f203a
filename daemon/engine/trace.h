/* The last ops that a device ran. Its worker records them, and any thread may read them. */
#pragma once

#include <pthread.h>

#include "os/process.h"
#include "os/user.h"
#include "proto/op/attnd_op.h"

#define TRACE_EVENTS 4096

/* Who sent an op, as far as a record that outlives the connection keeps it. */
struct client_label {
    uint64_t id;
    os_pid pid;
    os_user uid;
    char name[32];
};

struct trace_event {
    struct client_label client;
    attnd_kind kind;
    attnd_status status;
    uint32_t batch;
    uint64_t arrived_ns, started_ns, ended_ns;
    uint64_t device_ns, copy_in_ns, copy_out_ns;
};

struct trace {
    pthread_mutex_t lock;
    uint64_t count; /* ever recorded */
    struct trace_event events[TRACE_EVENTS];
};

void trace_record(struct trace *trace, const struct trace_event *event);

/* Copies the events out, oldest first, and returns how many there are. */
size_t trace_read(struct trace *trace, struct trace_event events[TRACE_EVENTS]);
