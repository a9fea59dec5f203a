#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "client/lib/run.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/wire/lane.h"

/* Sleeping and waking cost tens of microseconds, so the client first spins for this long. */
#define SPIN_NS (250 * NS_PER_US)
#define SPINS_PER_YIELD 32

/* A daemon that has died sends no wake-up, so a sleeping client checks the socket this often. */
#define CHECK_INTERVAL_NS (50 * NS_PER_MS)

struct attnd_prepared {
    uint64_t id;
    struct proxy proxy; /* its next run tells a new daemon of it */
    attnd_buffer *lane_buffer;
    struct op op;
    attnd_sequence *sequences[];
};

static struct lane *prepared_lane(const attnd_prepared *prepared)
{
    return (struct lane *)(void *)prepared->lane_buffer->data;
}

static struct outgoing prepared_outgoing(attnd_prepared *prepared)
{
    return (struct outgoing){VERB_PREPARE,
                             {.verb = (enum verb)prepared->op.args.kind},
                             &prepared->op,
                             .buffer = buffer_proxy(prepared->lane_buffer)};
}

attnd_status attnd_prepare(attnd_client *client, const attnd_op *op, attnd_prepared **prepared,
                           attnd_error *error)
{
    struct op own;

    TRY(run_import(&own, op, error));
    TRY(run_expect_buffers(&own, error));

    AUTO_FREE attnd_prepared *made =
        malloc(sizeof *made + own.args.sequence_count * sizeof(attnd_sequence *));
    if (!made)
        return error_no_memory(error);
    TRY(op_import(&made->op, op, error));
    for (uint32_t i = 0; i < own.args.sequence_count; i++)
        made->sequences[i] = own.args.sequences[i];
    if (own.args.sequences)
        made->op.args.sequences = made->sequences;
    TRY(attnd_buffer_new(client, sizeof(struct lane), &made->lane_buffer, error));
    made->proxy = (struct proxy){made, .id = &made->id};

    struct outgoing outgoing = prepared_outgoing(made);
    attnd_status status = proxy_create(client, &made->proxy, &outgoing, NULL, NULL, error);
    if (status == ATTND_OK)
        *prepared = TAKE(made);
    else
        attnd_buffer_free(made->lane_buffer);
    return status;
}

void attnd_prepared_free(attnd_prepared *prepared)
{
    if (!prepared)
        return;

    attnd_buffer *lane_buffer = prepared->lane_buffer;
    proxy_free(&prepared->proxy);
    attnd_buffer_free(lane_buffer);
}

/* Needs the lock. */
static attnd_status prepared_signal(attnd_prepared *prepared, uint32_t *run, attnd_error *error)
{
    attnd_client *client = prepared->proxy.client;
    struct lane *lane = prepared_lane(prepared);

    *run = atomic_fetch_add(&lane->requested, 1) + 1;
    if (atomic_load(&lane->watched))
        return ATTND_OK;
    return request_notify(client, &(struct outgoing){VERB_WAKE, .handle = &prepared->proxy}, error);
}

/* Needs the lock. */
static attnd_status prepared_trigger(attnd_prepared *prepared, uint32_t *run, attnd_error *error)
{
    attnd_client *client = prepared->proxy.client;

    if (prepared->proxy.generation == client->generation) {
        attnd_status status = prepared_signal(prepared, run, error);

        /* Otherwise the connection ended before the daemon could have seen the request. */
        if (prepared->proxy.generation == client->generation)
            return status;
    }

    struct outgoing outgoing = prepared_outgoing(prepared);
    TRY(client_await_connection(client, error));
    TRY(proxy_recreate(&prepared->proxy, &outgoing, NULL, error));
    return prepared_signal(prepared, run, error);
}

static bool lane_spin(const struct lane *lane, uint32_t run)
{
    uint64_t start = clock_ns();

    for (unsigned spins = 1; atomic_load(&lane->completed) != run; spins++) {
        clock_relax();
        if (spins % SPINS_PER_YIELD)
            continue;
        if (clock_ns() - start > SPIN_NS)
            return false;
        thread_yield();
    }
    return true;
}

static attnd_status prepared_check_daemon(attnd_prepared *prepared, struct wait *wait, attnd_error *error)
{
    attnd_client *client = prepared->proxy.client;

    TRY(client_enter(client, error));
    while (requests_pump(client, 0))
        continue;
    if (prepared->proxy.generation != client->generation)
        return client_leave(client, requests_explain_interruption(client, error));
    return client_leave(client, wait_continue(client, wait, error));
}

static attnd_status prepared_await(attnd_prepared *prepared, uint32_t run, attnd_error *error)
{
    struct lane *lane = prepared_lane(prepared);

    if (lane_spin(lane, run))
        return ATTND_OK;

    /* After a run that the program gave up, `completed` may be more than one behind. */
    struct wait wait = wait_begin(prepared->proxy.client);
    for (uint32_t completed; (completed = atomic_load(&lane->completed)) != run;) {
        lane_sleep(lane, completed, CHECK_INTERVAL_NS);
        if (atomic_load(&lane->completed) != run)
            TRY(prepared_check_daemon(prepared, &wait, error));
    }
    return ATTND_OK;
}

attnd_status attnd_prepared_run(attnd_prepared *prepared, attnd_result *result, attnd_error *error)
{
    attnd_client *client = prepared->proxy.client;
    const struct lane *lane = prepared_lane(prepared);
    uint32_t run = 0;

    TRY(run_check_result(result, error));

    /* The lane could overtake what is still in the socket, so behind such ops this one uses the socket too.
     */
    TRY(client_enter(client, error));
    if (requests_are_ahead(client, run_queue(client, &prepared->op))) {
        client_leave(client, ATTND_OK);
        return run_and_wait(client, &prepared->op, result, error);
    }
    TRY(client_leave(client, prepared_trigger(prepared, &run, error)));
    TRY(prepared_await(prepared, run, error));

    if (lane->status != ATTND_OK)
        return error_set(error, (attnd_status)lane->status, "%.*s", (int)sizeof lane->message - 1,
                         lane->message);
    return run_write_result(
        result,
        &(struct results){.batch = lane->batch, .queued_ns = lane->queued_ns, .device_ns = lane->device_ns},
        error);
}
