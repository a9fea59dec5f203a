#include "client/lib/run.h"

#include "base/cleanup.h"
#include "client/lib/connection.h"
#include "client/lib/staging.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/op/expect.h"
#include "proto/op/sized.h"
#include "proto/op/tensor.h"

attnd_status run_import(struct op *op, const attnd_op *theirs, attnd_error *error)
{
    TRY(op_import(op, theirs, error));
    TRY(expect_within_limit("sequences", "count", op->args.sequence_count, LIMIT_SEQUENCES, error));
    for (uint32_t i = 0; i < op->args.sequence_count; i++)
        if (!op->args.sequences[i])
            return error_set(error, ATTND_INVALID, "sequences: number %u is NULL", i);

    op_for_each_tensor (given, op) {
        const attnd_tensor *tensor = &given->tensor;
        struct reach reach;

        TRY(tensor_reach(given->name, tensor, &reach, error));
    }
    return ATTND_OK;
}

attnd_status run_expect_buffers(const struct op *op, attnd_error *error)
{
    const char *plain = staging_find_plain(op);

    if (plain)
        return error_set(error, ATTND_INVALID,
                         "%s: has no buffer; use attnd_tensor_alloc(), or attnd_run(), which copies", plain);
    return ATTND_OK;
}

const struct queue *run_queue(const attnd_client *client, const struct op *op)
{
    if (op->args.sequence_count > 0)
        return sequence_of(op->args.sequences[0])->queue;
    return op->args.queue ? queue_of(op->args.queue) : &client->first_queue;
}

attnd_status run_check_result(const attnd_result *result, attnd_error *error)
{
    return result ? sized_check_writable("result", result, error) : ATTND_OK;
}

attnd_status run_write_result(attnd_result *result, const struct results *results, attnd_error *error)
{
    attnd_result own = {sizeof own, results->batch, results->queued_ns, results->device_ns};

    return result ? sized_write("result", result, &own, sizeof own, error) : ATTND_OK;
}

static uint32_t appended_count(const struct op *op)
{
    return op->args.k_new ? op->args.sequence_count : 0;
}

/* Needs the lock. */
static attnd_status run_send(attnd_client *client, struct op *op, attnd_request *request, attnd_error *error)
{
    request->queue = run_queue(client, op);
    request->appended_count = appended_count(op);
    return connection_send(client, &(struct outgoing){(enum verb)op->args.kind, .op = op}, request, error);
}

attnd_status run_and_wait(attnd_client *client, struct op *op, attnd_result *result, attnd_error *error)
{
    attnd_request request = {.appended = op->args.sequences};

    TRY(client_enter(client, error));

    attnd_status status = run_send(client, op, &request, error);
    TRY(client_leave(client, status == ATTND_OK ? request_complete(&request, error) : status));
    return run_write_result(result, &request.results, error);
}

attnd_status attnd_run(attnd_client *client, const attnd_op *op, attnd_result *result, attnd_error *error)
{
    struct staging staging;
    struct op own;

    TRY(run_check_result(result, error));
    TRY(run_import(&own, op, error));
    if (!staging_find_plain(&own))
        return run_and_wait(client, &own, result, error);
    TRY(staging_begin(client, &staging, &own, error));
    return staging_end(client, &staging, run_and_wait(client, &own, result, error));
}

attnd_status attnd_check(attnd_client *client, const attnd_op *op, attnd_error *error)
{
    struct op own;

    TRY(run_import(&own, op, error));

    struct outgoing outgoing = {VERB_CHECK, {.verb = (enum verb)own.args.kind}, .op = &own};
    return connection_lock_and_call(client, &outgoing, NULL, error);
}

attnd_status attnd_submit(attnd_client *client, const attnd_op *op, attnd_request **request,
                          attnd_error *error)
{
    struct op own;

    TRY(run_import(&own, op, error));
    TRY(run_expect_buffers(&own, error));

    size_t list_bytes = appended_count(&own) * sizeof(attnd_sequence *);
    AUTO_FREE attnd_request *made = calloc(1, sizeof *made + list_bytes);
    if (!made)
        return error_no_memory(error);
    made->is_submitted = true;
    if (list_bytes > 0)
        made->appended =
            (attnd_sequence *const *)memcpy(made + 1, (const void *)own.args.sequences, list_bytes);

    TRY(client_enter(client, error));
    TRY(client_leave(client, run_send(client, &own, made, error)));
    *request = TAKE(made);
    return ATTND_OK;
}

attnd_status attnd_wait(attnd_request *request, int timeout_ms, attnd_result *result, attnd_error *error)
{
    uint64_t until_ns = timeout_ms < 0 ? CLOCK_NEVER : clock_ns() + (uint64_t)timeout_ms * NS_PER_MS;
    attnd_client *client = request->client;

    TRY(client_lock(client, error));
    if (client_leave(client, request_await(request, until_ns, NULL)) != ATTND_OK)
        return error_set(error, ATTND_PENDING, "the request has not ended yet");

    AUTO_FREE attnd_request *ended = request;
    TRY(request_outcome(ended, error));

    /* The op has succeeded, and a `result` with no size must not hide that. */
    run_write_result(result, &ended->results, NULL);
    return ATTND_OK;
}

void attnd_cancel(attnd_request *request)
{
    attnd_client *client = request->client;

    if (client_lock(client, NULL) != ATTND_OK)
        return;
    if (!request->is_done)
        request_notify(client, &(struct outgoing){VERB_CANCEL, .arguments.request = request->id}, NULL);
    client_leave(client, ATTND_OK);
}

void attnd_abandon(attnd_request *request)
{
    if (!request || client_lock(request->client, NULL) != ATTND_OK)
        return;
    request_abandon(request);
    client_leave(request->client, ATTND_OK);
    free(request);
}

attnd_request *attnd_finished(attnd_client *client)
{
    if (client_enter(client, NULL) != ATTND_OK)
        return NULL;
    while (!client_first_finished(client) && requests_pump(client, 0))
        continue;

    attnd_request *request = client_first_finished(client);
    client_leave(client, ATTND_OK);
    return request;
}
