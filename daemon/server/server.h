/* The server is the libuv loop that speaks to clients: the main thread. It never calls a GPU
 * runtime and never blocks. */
#pragma once

#include <uv.h>

#include "daemon/engine/engine.h"
#include "daemon/server/policy.h"
#include "daemon/server/watch.h"
#include "os/listener.h"
#include "proto/wire/codec.h"

struct peer;

struct server {
    struct engine *engine;
    const struct policy *policy;
    struct listener *listener;
    uint64_t stop_timeout_ns; /* how long accepted work may go on after SIGTERM */
    uint64_t idle_timeout_ns; /* how long it stays without a client; 0: for ever */
    uint64_t started_ns;
    bool is_stopping;
    bool is_wddm; /* see os_gpus_are_wddm() */

    uv_loop_t loop;
    struct watch accepting;
    uv_timer_t accept_pause, health_check, stop_timer, idle_timer;
    uv_async_t tasks_finished;

    struct list users, peers;
    struct account report_reserve; /* the total of the users' */
    uint64_t last_peer_id;

    /* For the one packet that is being read or written. */
    struct peer *sender;
    struct resolver resolver;
    struct wire_parser parser;
    char incoming[LIMIT_PACKET_BYTES], outgoing[LIMIT_PACKET_BYTES];
};

/* The first five fields must be set, and the rest zero. */
attnd_status server_init(struct server *server, attnd_error *error);

/* Serves until it has been stopped or idle, and everything is freed. If a device is lost it fails what is in
 * flight and exits the process, because nothing that the device touched can be freed. */
void server_run(struct server *server);

/* Closes every handle on the loop. False if a thread is stuck on a client's descriptor; the engine must then
 * not be destroyed. */
bool server_destroy(struct server *server);

/* Puts the policy into force for everyone, now. */
void server_apply_policy(struct server *server);

/* Stops taking connections and requests, and ends the loop once accepted work is done. */
void server_stop(struct server *server);

/* Acts on a change in its peers or the engine's objects. With none left and no listener, the loop ends. */
void server_update(struct server *server);
