#include "daemon/manager.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "os/clock.h"
#include "proto/op/error.h"

#define FIRST_HANDED_FD 3

const struct manager_signal manager_signals[MANAGER_SIGNALS] = {
    {SIGTERM, "SIGTERM", false},
    {SIGINT, "SIGINT", false},
    {SIGHUP, "SIGHUP", true},
};

/* The soft limit is low only for the sake of select(), which nothing here uses. */
static void raise_descriptor_limit(void)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

void manager_prepare_process(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGHUP, SIG_IGN); /* until the service handles it */
    raise_descriptor_limit();
}

static attnd_status manager_load(struct manager *manager, void *library, attnd_error *error)
{
    int (*listen_fds)(int unset_environment) = dlsym(library, "sd_listen_fds");
    int (*watchdog_enabled)(int unset_environment, uint64_t *us) = dlsym(library, "sd_watchdog_enabled");
    uint64_t watchdog_us;

    manager->notify = dlsym(library, "sd_notify");
    if (!listen_fds || !watchdog_enabled || !manager->notify)
        return error_set(error, ATTND_UNSUPPORTED, "libsystemd is too old");

    int sockets = listen_fds(true);
    if (sockets < 0 || sockets > 1)
        return error_set(error, ATTND_INVALID, "the service manager must hand attnd one socket, or none");
    if (sockets == 1)
        manager->socket = FIRST_HANDED_FD;
    if (watchdog_enabled(true, &watchdog_us) > 0)
        manager->watchdog_ns = watchdog_us * NS_PER_US;
    return ATTND_OK;
}

attnd_status manager_init(struct manager *manager, attnd_error *error)
{
    *manager = (struct manager){.socket = -1};
    if (!getenv("LISTEN_FDS") && !getenv("NOTIFY_SOCKET"))
        return ATTND_OK;

    void *library = dlopen("libsystemd.so.0", RTLD_NOW);
    if (!library)
        return error_set(error, ATTND_NOT_FOUND,
                         "LISTEN_FDS or NOTIFY_SOCKET is set, and answering it takes libsystemd: %s",
                         dlerror());
    return manager_load(manager, library, error);
}
