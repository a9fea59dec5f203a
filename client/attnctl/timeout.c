#include "client/attnctl/timeout.h"

#include "base/macros.h"
#include "client/attnctl/progress.h"
#include "os/clock.h"

#define PROBE_INTERVAL_NS (2 * NS_PER_S)

static struct {
    uint64_t limit_ns, probed_ns;
    const char *activity;
    bool has_expired; /* after which cleaning up does not wait either */
} timeout;

static void show_activity(void)
{
    if (timeout.activity)
        progress_show(timeout.activity, -1);
}

static bool is_within(void *limit_ns, uint64_t waited_ns)
{
    show_activity();
    return waited_ns < *(const uint64_t *)limit_ns;
}

/* A refusal is an answer too. */
static bool daemon_answers(const char *socket, uint64_t within_ns)
{
    attnd_options options = {
        .size = sizeof options, .socket = socket, .keep_waiting = is_within, .context = &within_ns};
    attnd_client *client;
    attnd_status status = attnd_connect(&options, &client, NULL);

    attnd_disconnect(client);
    return status != ATTND_CANCELLED;
}

static bool keep_waiting(void *context, uint64_t waited_ns)
{
    const attnd_options *options = context;
    uint64_t interval_ns = MIN(PROBE_INTERVAL_NS, timeout.limit_ns / 2);

    show_activity();
    if (timeout.limit_ns && !timeout.has_expired &&
        MIN(waited_ns, clock_ns() - timeout.probed_ns) >= interval_ns) {
        timeout.has_expired = !daemon_answers(options->socket, timeout.limit_ns - interval_ns);
        timeout.probed_ns = clock_ns();
    }
    return !timeout.has_expired;
}

void timeout_attach(attnd_options *options, uint64_t limit_ns)
{
    timeout.limit_ns = limit_ns;
    options->keep_waiting = keep_waiting;
    options->context = options;
}

void timeout_set_activity(const char *activity)
{
    timeout.activity = activity;
}
