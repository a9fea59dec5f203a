#include "tests/service/scenario.h"

#include "base/cleanup.h"
#include "proto/op/error.h"
#include "reference/noise.h"
#include "tests/support/sample.h"

static attnd_tensor rows_at(void *data, int64_t rows)
{
    attnd_tensor tensor = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, rows, 1, SCENARIO_DIM});

    tensor.data = data;
    return tensor;
}

attnd_status scenario_open(struct scenario *scenario, const char *socket, uint64_t seed, attnd_error *error)
{
    attnd_tensor *shared[] = {&scenario->q,   &scenario->k,         &scenario->v,
                              &scenario->out, &scenario->k_lengths, NULL};

    *scenario = (struct scenario){.seed = seed};
    scenario->q = scenario->out = rows_at(NULL, SCENARIO_QUERIES);
    scenario->k = scenario->v = rows_at(NULL, SCENARIO_KEYS);
    scenario->k_lengths = attnd_tensor_dense(ATTND_INT32, 1, (int64_t[]){1});

    TRY(attnd_connect(&(attnd_options){sizeof(attnd_options), .socket = socket}, &scenario->client, error));
    TRY(attnd_queue_new(scenario->client, NULL, ATTND_BULK, &scenario->queue, error));
    for (attnd_tensor **tensor = shared; *tensor; tensor++)
        TRY(attnd_tensor_alloc(scenario->client, *tensor, error));
    *(int32_t *)scenario->k_lengths.data = SCENARIO_KEYS;
    scenario->op = (attnd_op){sizeof scenario->op, .queue = scenario->queue, .q = &scenario->q,
                              .k = &scenario->k,   .v = &scenario->v,        .out = &scenario->out};
    return attnd_prepare(scenario->client, &scenario->op, &scenario->prepared, error);
}

static attnd_status run_plain(struct scenario *scenario, attnd_error *error)
{
    attnd_tensor q = rows_at(scenario->plain_q, SCENARIO_QUERIES),
                 k = rows_at(scenario->plain_kv[0], SCENARIO_KEYS);
    attnd_op op = scenario->op;

    op.q = &q;
    op.k = &k;
    return attnd_run(scenario->client, &op, NULL, error);
}

static attnd_status run_submitted(struct scenario *scenario, attnd_error *error)
{
    attnd_op op = scenario->op;
    attnd_request *request;

    op.k_lengths = &scenario->k_lengths;
    TRY(attnd_submit(scenario->client, &op, &request, error));
    return attnd_wait(request, -1, NULL, error);
}

static attnd_status run_prepared(struct scenario *scenario, attnd_error *error)
{
    return attnd_prepared_run(scenario->prepared, NULL, error);
}

struct backward {
    attnd_tensor q, k, v, out, lse, dq, dk, dv;
    attnd_op op;
};

/* All in plain memory but `out`. The queries serve as dout too. */
static void backward_init(struct backward *pass, struct scenario *scenario, attnd_tensor out)
{
    *pass = (struct backward){
        .q = rows_at(scenario->plain_q, SCENARIO_QUERIES),
        .k = rows_at(scenario->plain_kv[0], SCENARIO_KEYS),
        .v = rows_at(scenario->plain_kv[1], SCENARIO_KEYS),
        .out = out,
        .lse = attnd_tensor_dense(ATTND_FP32, 3, (int64_t[]){1, 1, SCENARIO_QUERIES}),
        .dq = rows_at(scenario->dq, SCENARIO_QUERIES),
        .dk = rows_at(scenario->dkv[0], SCENARIO_KEYS),
        .dv = rows_at(scenario->dkv[1], SCENARIO_KEYS),
        .op = {sizeof(attnd_op), ATTND_BACKWARD, .q = &pass->q, .k = &pass->k, .v = &pass->v,
               .out = &pass->out, .lse = &pass->lse, .dout = &pass->q, .dq = &pass->dq, .dk = &pass->dk,
               .dv = &pass->dv},
    };
    pass->lse.data = scenario->lse;
}

static attnd_status run_trained(struct scenario *scenario, attnd_error *error)
{
    attnd_op forward = scenario->op;
    struct backward backward;

    backward_init(&backward, scenario, scenario->out);
    forward.lse = &backward.lse;
    TRY(attnd_run(scenario->client, &forward, NULL, error));
    return attnd_run(scenario->client, &backward.op, NULL, error);
}

static void cleanup_tensor(attnd_tensor *tensor)
{
    attnd_buffer_free(tensor->buffer);
}

static attnd_status run_on_device(struct scenario *scenario, attnd_error *error)
{
    CLEANUP(cleanup_tensor) attnd_tensor k = rows_at(NULL, SCENARIO_KEYS);
    attnd_op copy = {sizeof copy, ATTND_COPY, scenario->queue, .src = &scenario->k, .dst = &k},
             op = scenario->op;

    op.k = &k;
    TRY(attnd_tensor_alloc_device(scenario->client, scenario->queue, &k, error));
    TRY(attnd_run(scenario->client, &copy, NULL, error));
    return attnd_run(scenario->client, &op, NULL, error);
}

static void cleanup_sequence(attnd_sequence **sequence)
{
    attnd_sequence_free(*sequence);
}

/* All the keys but the last go into a sequence, and the last into its fork, which has to copy a page for it.
 */
static attnd_status run_cached(struct scenario *scenario, attnd_error *error)
{
    CLEANUP(cleanup_sequence) attnd_sequence *prefix = NULL;
    CLEANUP(cleanup_sequence) attnd_sequence *fork = NULL;
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, SCENARIO_DIM, 0};
    attnd_tensor k = scenario->k, v = scenario->v;
    attnd_op op = {sizeof op,           ATTND_APPEND, .sequences = &prefix,
                   .sequence_count = 1, .k_new = &k,  .v_new = &v};

    k.shape[1] = v.shape[1] = SCENARIO_KEYS - 1;
    TRY(attnd_sequence_new(scenario->client, scenario->queue, &shape, &prefix, error));
    TRY(attnd_run(scenario->client, &op, NULL, error));
    TRY(attnd_sequence_fork(prefix, &fork, error));

    k.offset = v.offset = sample_bytes(&k);
    k.shape[1] = v.shape[1] = 1;
    op.kind = ATTND_FORWARD;
    op.sequences = &fork;
    op.q = &scenario->q;
    op.out = &scenario->out;
    return attnd_run(scenario->client, &op, NULL, error);
}

static void scenario_fill(struct scenario *scenario, uint16_t *plain, const attnd_tensor *shared)
{
    struct noise noise = {++scenario->seed << 32};

    noise_fill(&noise, ATTND_BF16, plain, sample_bytes(shared) / sizeof *plain);
    memcpy(shared->data, plain, sample_bytes(shared));
}

attnd_status scenario_run(struct scenario *scenario, attnd_error *error)
{
    static attnd_status (*const ways[WAY_COUNT])(struct scenario *, attnd_error *) = {
        run_plain, run_submitted, run_prepared, run_trained, run_on_device, run_cached};

    scenario_fill(scenario, scenario->plain_q, &scenario->q);
    scenario_fill(scenario, scenario->plain_kv[0], &scenario->k);
    scenario_fill(scenario, scenario->plain_kv[1], &scenario->v);
    for (scenario->reached = 0; scenario->reached < WAY_COUNT; scenario->reached++) {
        memset(scenario->out.data, 0xFF, sample_bytes(&scenario->out));
        TRY(ways[scenario->reached](scenario, error));
        memcpy(scenario->results[scenario->reached], scenario->out.data, sample_bytes(&scenario->out));
    }
    return ATTND_OK;
}

void scenario_verify(struct scenario *scenario)
{
    attnd_tensor q = rows_at(scenario->plain_q, SCENARIO_QUERIES),
                 k = rows_at(scenario->plain_kv[0], SCENARIO_KEYS),
                 v = rows_at(scenario->plain_kv[1], SCENARIO_KEYS);

    for (enum way way = 0; way < scenario->reached; way++) {
        attnd_tensor out = rows_at(scenario->results[way], SCENARIO_QUERIES);

        sample_verify_op(&(attnd_op){sizeof(attnd_op), .q = &q, .k = &k, .v = &v, .out = &out});
    }
    if (scenario->reached > WAY_TRAINED) {
        struct backward backward;

        backward_init(&backward, scenario, rows_at(scenario->results[WAY_TRAINED], SCENARIO_QUERIES));
        sample_verify_op(&backward.op);
    }
}

void scenario_complete(const char *socket)
{
    struct scenario scenario;

    ASSERT_OK(scenario_open(&scenario, socket, (uint64_t)getpid(), &error));
    ASSERT_OK(scenario_run(&scenario, &error));
    scenario_verify(&scenario);
    attnd_disconnect(scenario.client);
}
