/* The service is the daemon as its administrator and its service manager see it: a server that handles
 * signals and reports its state. There is one, and it belongs to the main thread. */
#pragma once

#include "daemon/manager.h"
#include "daemon/options.h"
#include "daemon/server/server.h"

struct service {
    struct options options;
    struct policy policy; /* in force */
    struct manager manager;
    struct listener listener;
    struct engine engine;
    struct server server;
    uv_signal_t signals[MANAGER_SIGNALS]; /* for manager_signals */
    uv_timer_t watchdog;
};

/* Starts the devices and serves until it is told to stop or has been idle. The first two fields must be set,
 * and the rest zero. */
attnd_status service_run(struct service *service, attnd_error *error);
