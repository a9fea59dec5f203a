#include "daemon/service.h"

#include <limits.h>

#include "daemon/devices.h"
#include "daemon/log.h"
#include "driver/driver.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

#define PINGS_PER_WATCHDOG 4

static void on_stop_signal(uv_signal_t *signal, int number)
{
    struct service *service = signal->data;

    (void)number;
    log_line(LOG_INFO, "stopping on %s", manager_signals[signal - service->signals].name);
    manager_notify(&service->manager, "STOPPING=1");
    server_stop(&service->server);
}

static void on_reload_signal(uv_signal_t *signal, int number)
{
    struct service *service = signal->data;
    attnd_error error = ATTND_ERROR_INIT;
    struct policy policy;

    (void)number;
    if (options_make_policy(&service->options, &policy, &error) != ATTND_OK) {
        log_line(LOG_ERR, "%s; the old settings stay in force", error.message);
        manager_notify(&service->manager, "STATUS=Serving with old settings: the log says why");
        return;
    }
    policy_destroy(&service->policy);
    service->policy = policy;
    server_apply_policy(&service->server);
    log_line(LOG_INFO, "reloaded the settings");
    manager_notify(&service->manager, "STATUS=Serving");
}

/* Both clocks stand still in a suspend, ours and the manager's. */
static void on_watchdog_due(uv_timer_t *timer)
{
    struct service *service = timer->data;

    if (engine_check_health(&service->engine, NULL) == ATTND_OK)
        manager_notify(&service->manager, "WATCHDOG=1");
}

static int service_handle_signal(struct service *service, unsigned index)
{
    const struct manager_signal *kind = &manager_signals[index];
    uv_signal_t *signal = &service->signals[index];
    int failure = uv_signal_init(&service->server.loop, signal);

    signal->data = service;
    return failure ? failure
                   : uv_signal_start(signal, kind->reloads ? on_reload_signal : on_stop_signal, kind->number);
}

/* The server closes these handles with its own. */
static attnd_status service_start_handles(struct service *service, attnd_error *error)
{
    uint64_t ping_ms = DIV_UP(service->manager.watchdog_ns / PINGS_PER_WATCHDOG, NS_PER_MS);
    int failure = uv_timer_init(&service->server.loop, &service->watchdog);

    for (unsigned i = 0; i < MANAGER_SIGNALS && !failure; i++)
        failure = service_handle_signal(service, i);
    if (failure)
        return error_set(error, ATTND_SYSTEM, "cannot watch for signals: %s", uv_strerror(failure));
    service->watchdog.data = service;
    if (ping_ms > 0)
        uv_timer_start(&service->watchdog, on_watchdog_due, ping_ms, ping_ms);
    return ATTND_OK;
}

static attnd_status service_listen(struct service *service, attnd_error *error)
{
    const struct options *options = &service->options;
    char path[PATH_MAX];

    if (service->manager.socket >= 0)
        return listener_adopt(&service->listener, service->manager.socket, error);
    if (!options->socket)
        TRY(socket_default_path(false, path, sizeof path, error));
    return listener_open(&service->listener, options->socket ? options->socket : path, options->socket_mode,
                         error);
}

static attnd_status service_open_disk(struct service *service, attnd_error *error)
{
    const uint64_t limit = service->policy.cache.values[CACHE_DISK_BYTES];

    if (!service->options.cache_dir)
        return ATTND_OK;
    service->engine.save_ns = service->options.stop_timeout_ns;

    attnd_status status = disk_open(service->options.cache_dir, limit, &service->engine.disk, error);
    if (status != ATTND_QUOTA)
        return status;
    log_line(LOG_WARNING, "%s; prefixes stay in memory", error->message);
    return ATTND_OK;
}

static attnd_status service_start(struct service *service, attnd_error *error)
{
    const struct options *options = &service->options;
    struct server *server = &service->server;

    /* A daemon for one PCI address moves there whole, with the driver's threads and the memory that they
     * touch. */
    if (options->device_count == 1)
        thread_confine_near(pthread_self(), options->devices[0]);
    hip_tune_environment();
    TRY(engine_init(&service->engine, options->hang_timeout_ns, error));
    TRY(service_open_disk(service, error));
    for (unsigned i = 0; i < options->device_count; i++)
        TRY(devices_add(&service->engine, options->devices[i], &options->device, error));

    server->engine = &service->engine;
    server->policy = &service->policy;
    server->listener = &service->listener;
    server->stop_timeout_ns = options->stop_timeout_ns;
    server->idle_timeout_ns = options->idle_timeout_ns;
    TRY(server_init(server, error));
    return service_start_handles(service, error);
}

/* The socket comes first, so that clients wait in its backlog while the devices start. */
attnd_status service_run(struct service *service, attnd_error *error)
{
    TRY(manager_init(&service->manager, error));
    TRY(service_listen(service, error));

    attnd_status status = service_start(service, error);
    if (status == ATTND_OK) {
        log_line(LOG_INFO, "listening on %s", service->listener.address.path);
        manager_notify(&service->manager, "READY=1\nSTATUS=Serving");
        server_run(&service->server);
        if (server_destroy(&service->server))
            engine_destroy(&service->engine);
    }
    listener_close(&service->listener);
    return status;
}
