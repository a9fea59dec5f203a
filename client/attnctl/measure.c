#include "client/attnctl/measure.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/clients.h"
#include "client/attnctl/progress.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

#define MIN_RUNS 3
#define SAMPLES_KEPT (1 << 18)

/* The latest times that were measured. It holds no pointer, so processes can share one. */
struct samples {
    uint64_t count; /* of all that were added */
    float us[SAMPLES_KEPT];
};

/* What one client saw while it repeated the op. */
struct timing {
    attnd_error error;
    attnd_device device;
    uint64_t start, end, batched;
    bool finished;
    struct samples round_trips;
};

/* Shared with the clients. */
struct together {
    const struct measure *measure;
    struct timing timings[];
};

static void samples_add(struct samples *samples, uint64_t ns)
{
    samples->us[samples->count++ % SAMPLES_KEPT] = (float)ns / 1000;
}

static size_t samples_kept(const struct samples *samples)
{
    return MIN(samples->count, SAMPLES_KEPT);
}

static int compare_floats(const void *a, const void *b)
{
    float first = *(const float *)a, second = *(const float *)b;

    return (first > second) - (first < second);
}

/* The value that `fraction` of these lie below. It sorts them. */
static double quantile(float *us, size_t count, double fraction)
{
    qsort(us, count, sizeof *us, compare_floats);
    return count ? us[MIN((size_t)(fraction * (double)count), count - 1)] : 0;
}

static bool goes_on(const struct samples *samples, uint64_t start, uint64_t duration_ns, const char *activity)
{
    uint64_t elapsed = clock_ns() - start;

    if (activity)
        progress_show(activity, (double)elapsed / (double)duration_ns);
    return elapsed < duration_ns || samples->count < MIN_RUNS;
}

static void set_median(json_t *figures, const char *name, struct samples *samples)
{
    json_object_set_new(figures, name, json_real(quantile(samples->us, samples_kept(samples), 0.5)));
}

static attnd_status time_device(const struct workload *workload, uint64_t duration_ns, json_t *figures,
                                attnd_error *error)
{
    AUTO_FREE struct samples *samples = calloc(1, sizeof *samples);
    attnd_result result = {.size = sizeof result};
    attnd_op op = workload->op;

    if (!samples)
        return error_no_memory(error);
    op.profile = true;
    for (uint64_t start = clock_ns(); goes_on(samples, start, duration_ns, "timing the device");) {
        TRY(attnd_run(workload->client, &op, &result, error));
        samples_add(samples, result.device_ns);
    }
    set_median(figures, "device_us", samples);
    return ATTND_OK;
}

/* The two alternate, so that other load on the machine affects both alike. */
static attnd_status time_ping(const struct workload *workload, uint64_t duration_ns, json_t *figures,
                              attnd_error *error)
{
    AUTO_FREE struct samples *empty = calloc(1, sizeof *empty);
    AUTO_FREE struct samples *full = calloc(1, sizeof *full);

    if (!empty || !full)
        return error_no_memory(error);
    for (uint64_t start = clock_ns(); goes_on(full, start, duration_ns, "timing an empty message");) {
        uint64_t sent = clock_ns();

        TRY(attnd_queue_sync(workload->client, NULL, error));
        samples_add(empty, clock_ns() - sent);
        sent = clock_ns();
        TRY(attnd_run(workload->client, &workload->op, NULL, error));
        samples_add(full, clock_ns() - sent);
    }
    set_median(figures, "empty_us", empty);
    set_median(figures, "socket_us", full);
    return ATTND_OK;
}

/* With no prepared op, it goes over the socket. */
static attnd_status timing_run(struct timing *timing, const struct workload *workload,
                               attnd_prepared *prepared, uint64_t duration_ns, const char *activity,
                               attnd_error *error)
{
    attnd_result result = {.size = sizeof result};

    timing->device = workload->device;
    for (timing->start = clock_ns(); goes_on(&timing->round_trips, timing->start, duration_ns, activity);) {
        uint64_t sent = clock_ns();

        TRY(prepared ? attnd_prepared_run(prepared, &result, error)
                     : attnd_run(workload->client, &workload->op, &result, error));
        timing->end = clock_ns();
        timing->batched += result.batch;
        samples_add(&timing->round_trips, timing->end - sent);
    }
    timing->finished = true;
    return ATTND_OK;
}

static attnd_status timings_summarise(const struct timing *timings, size_t count, json_t *figures,
                                      attnd_error *error)
{
    uint64_t start = CLOCK_NEVER, end = 0, runs = 0, batched = 0;
    size_t kept = 0;

    for (const struct timing *timing = timings; timing < timings + count; timing++)
        kept += samples_kept(&timing->round_trips);

    AUTO_FREE float *us = calloc(kept + 1, sizeof *us);
    float *next = us;
    if (!us)
        return error_no_memory(error);
    for (const struct timing *timing = timings; timing < timings + count; timing++) {
        next = mempcpy(next, timing->round_trips.us, samples_kept(&timing->round_trips) * sizeof *us);
        start = MIN(start, timing->start);
        end = MAX(end, timing->end);
        runs += timing->round_trips.count;
        batched += timing->batched;
    }
    json_object_set_new(figures, "device", json_string(timings->device.name));
    json_object_set_new(figures, "model", json_string(timings->device.model));
    json_object_set_new(figures, "runs", json_integer((json_int_t)runs));
    json_object_set_new(figures, "round_trip_us", json_real(quantile(us, kept, 0.5)));
    json_object_set_new(figures, "p99_us", json_real(quantile(us, kept, 0.99)));
    json_object_set_new(figures, "ops_per_s", json_real((double)runs * NS_PER_S / (double)(end - start)));
    json_object_set_new(figures, "mean_batch", json_real((double)batched / (double)runs));
    return ATTND_OK;
}

static attnd_status open_prepared(const struct measure *measure, struct workload *workload,
                                  attnd_prepared **prepared, attnd_error *error)
{
    TRY(workload_open(workload, &measure->connection, &measure->shape, &measure->options, error));
    return measure->socket_only ? ATTND_OK : attnd_prepare(workload->client, &workload->op, prepared, error);
}

attnd_status measure_alone(const struct measure *measure, json_t *figures, attnd_error *error)
{
    CLEANUP(workload_close) struct workload workload = {0};
    AUTO_FREE struct timing *timing = calloc(1, sizeof *timing);
    attnd_prepared *prepared = NULL;
    uint64_t share_ns = measure->duration_ns / (measure->ping ? 3 : 2);

    if (!timing)
        return error_no_memory(error);
    TRY(open_prepared(measure, &workload, &prepared, error));
    TRY(time_device(&workload, share_ns, figures, error));
    if (measure->ping)
        TRY(time_ping(&workload, share_ns, figures, error));
    TRY(timing_run(timing, &workload, prepared, share_ns, "timing round trips", error));
    return timings_summarise(timing, 1, figures, error);
}

static void client_run(void *context, unsigned index)
{
    CLEANUP(workload_close) struct workload workload = {0};
    struct together *together = context;
    struct timing *timing = &together->timings[index];
    attnd_error *error = &timing->error;
    attnd_prepared *prepared = NULL;

    error->size = sizeof *error;
    error->status = open_prepared(together->measure, &workload, &prepared, error);
    if (clients_await_others(error->status == ATTND_OK))
        error->status = timing_run(timing, &workload, prepared, together->measure->duration_ns, NULL, error);
}

static attnd_status together_run(struct together *together, json_t *figures, attnd_error *error)
{
    const struct measure *measure = together->measure;
    const struct timing *timings = together->timings;
    attnd_status status = clients_start(measure->clients, client_run, together, error);

    for (uint64_t start = clock_ns(); !clients_have_ended(); thread_sleep(20 * NS_PER_MS))
        progress_show("timing the clients", (double)(clock_ns() - start) / (double)measure->duration_ns);
    TRY(status);
    for (unsigned i = 0; i < measure->clients; i++)
        if (timings[i].error.status != ATTND_OK)
            return error_set(error, timings[i].error.status, "client %u: %s", i + 1,
                             timings[i].error.message);
    for (unsigned i = 0; i < measure->clients; i++)
        if (!timings[i].finished)
            return error_set(error, ATTND_SYSTEM, "client %u was killed", i + 1);
    return timings_summarise(timings, measure->clients, figures, error);
}

attnd_status measure_together(const struct measure *measure, json_t *figures, attnd_error *error)
{
    size_t bytes = sizeof(struct together) + measure->clients * sizeof(struct timing);
    struct together *together = clients_memory_new(bytes);

    if (!together)
        return error_from_errno(error, "cannot make room for %u clients' times", measure->clients);
    together->measure = measure;

    attnd_status status = together_run(together, figures, error);
    clients_memory_free(together, bytes);
    return status;
}
