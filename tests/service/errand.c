#include "tests/service/errand.h"

#include "base/cleanup.h"
#include "proto/op/error.h"
#include "reference/noise.h"
#include "tests/support/sample.h"

static attnd_tensor rows_at(void *data, int64_t rows)
{
    attnd_tensor tensor = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, rows, 1, ERRAND_DIM});

    tensor.data = data;
    return tensor;
}

attnd_status errand_open(struct errand *errand, const char *socket, uint64_t seed, attnd_error *error)
{
    attnd_tensor *shared[] = {&errand->q, &errand->k, &errand->v, &errand->out, &errand->k_lengths, NULL};

    *errand = (struct errand){.seed = seed};
    errand->q = errand->out = rows_at(NULL, ERRAND_QUERIES);
    errand->k = errand->v = rows_at(NULL, ERRAND_KEYS);
    errand->k_lengths = attnd_tensor_dense(ATTND_INT32, 1, (int64_t[]){1});

    TRY(attnd_connect(&(attnd_options){sizeof(attnd_options), .socket = socket}, &errand->client, error));
    TRY(attnd_queue_new(errand->client, NULL, ATTND_BULK, &errand->queue, error));
    for (attnd_tensor **tensor = shared; *tensor; tensor++)
        TRY(attnd_tensor_alloc(errand->client, *tensor, error));
    *(int32_t *)errand->k_lengths.data = ERRAND_KEYS;
    errand->op = (attnd_op){sizeof errand->op, .queue = errand->queue, .q = &errand->q,
                            .k = &errand->k,   .v = &errand->v,        .out = &errand->out};
    return attnd_prepare(errand->client, &errand->op, &errand->prepared, error);
}

static attnd_status run_plain(struct errand *errand, attnd_error *error)
{
    attnd_tensor q = rows_at(errand->plain_q, ERRAND_QUERIES), k = rows_at(errand->plain_kv[0], ERRAND_KEYS);
    attnd_op op = errand->op;

    op.q = &q;
    op.k = &k;
    return attnd_run(errand->client, &op, NULL, error);
}

static attnd_status run_submitted(struct errand *errand, attnd_error *error)
{
    attnd_op op = errand->op;
    attnd_request *request;

    op.k_lengths = &errand->k_lengths;
    TRY(attnd_submit(errand->client, &op, &request, error));
    return attnd_wait(request, -1, NULL, error);
}

static attnd_status run_prepared(struct errand *errand, attnd_error *error)
{
    return attnd_prepared_run(errand->prepared, NULL, error);
}

struct backward {
    attnd_tensor q, k, v, out, lse, dq, dk, dv;
    attnd_op op;
};

/* All in plain memory but `out`. The queries serve as dout too. */
static void backward_init(struct backward *pass, struct errand *errand, attnd_tensor out)
{
    *pass = (struct backward){
        .q = rows_at(errand->plain_q, ERRAND_QUERIES),
        .k = rows_at(errand->plain_kv[0], ERRAND_KEYS),
        .v = rows_at(errand->plain_kv[1], ERRAND_KEYS),
        .out = out,
        .lse = attnd_tensor_dense(ATTND_FP32, 3, (int64_t[]){1, 1, ERRAND_QUERIES}),
        .dq = rows_at(errand->dq, ERRAND_QUERIES),
        .dk = rows_at(errand->dkv[0], ERRAND_KEYS),
        .dv = rows_at(errand->dkv[1], ERRAND_KEYS),
        .op = {sizeof(attnd_op), ATTND_BACKWARD, .q = &pass->q, .k = &pass->k, .v = &pass->v,
               .out = &pass->out, .lse = &pass->lse, .dout = &pass->q, .dq = &pass->dq, .dk = &pass->dk,
               .dv = &pass->dv},
    };
    pass->lse.data = errand->lse;
}

static attnd_status run_trained(struct errand *errand, attnd_error *error)
{
    attnd_op forward = errand->op;
    struct backward backward;

    backward_init(&backward, errand, errand->out);
    forward.lse = &backward.lse;
    TRY(attnd_run(errand->client, &forward, NULL, error));
    return attnd_run(errand->client, &backward.op, NULL, error);
}

static void cleanup_tensor(attnd_tensor *tensor)
{
    attnd_buffer_free(tensor->buffer);
}

static attnd_status run_on_device(struct errand *errand, attnd_error *error)
{
    CLEANUP(cleanup_tensor) attnd_tensor k = rows_at(NULL, ERRAND_KEYS);
    attnd_op copy = {sizeof copy, ATTND_COPY, errand->queue, .src = &errand->k, .dst = &k}, op = errand->op;

    op.k = &k;
    TRY(attnd_tensor_alloc_device(errand->client, errand->queue, &k, error));
    TRY(attnd_run(errand->client, &copy, NULL, error));
    return attnd_run(errand->client, &op, NULL, error);
}

static void cleanup_sequence(attnd_sequence **sequence)
{
    attnd_sequence_free(*sequence);
}

/* All the keys but the last go into a sequence, and the last into its fork, which has to copy a page for it.
 */
static attnd_status run_cached(struct errand *errand, attnd_error *error)
{
    CLEANUP(cleanup_sequence) attnd_sequence *prefix = NULL;
    CLEANUP(cleanup_sequence) attnd_sequence *fork = NULL;
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, ERRAND_DIM, 0};
    attnd_tensor k = errand->k, v = errand->v;
    attnd_op op = {sizeof op,           ATTND_APPEND, .sequences = &prefix,
                   .sequence_count = 1, .k_new = &k,  .v_new = &v};

    k.shape[1] = v.shape[1] = ERRAND_KEYS - 1;
    TRY(attnd_sequence_new(errand->client, errand->queue, &shape, &prefix, error));
    TRY(attnd_run(errand->client, &op, NULL, error));
    TRY(attnd_sequence_fork(prefix, &fork, error));

    k.offset = v.offset = sample_bytes(&k);
    k.shape[1] = v.shape[1] = 1;
    op.kind = ATTND_FORWARD;
    op.sequences = &fork;
    op.q = &errand->q;
    op.out = &errand->out;
    return attnd_run(errand->client, &op, NULL, error);
}

static void errand_fill(struct errand *errand, uint16_t *plain, const attnd_tensor *shared)
{
    struct noise noise = {++errand->seed << 32};

    noise_fill(&noise, ATTND_BF16, plain, sample_bytes(shared) / sizeof *plain);
    memcpy(shared->data, plain, sample_bytes(shared));
}

attnd_status errand_run(struct errand *errand, attnd_error *error)
{
    static attnd_status (*const ways[WAY_COUNT])(struct errand *, attnd_error *) = {
        run_plain, run_submitted, run_prepared, run_trained, run_on_device, run_cached};

    errand_fill(errand, errand->plain_q, &errand->q);
    errand_fill(errand, errand->plain_kv[0], &errand->k);
    errand_fill(errand, errand->plain_kv[1], &errand->v);
    for (errand->reached = 0; errand->reached < WAY_COUNT; errand->reached++) {
        memset(errand->out.data, 0xFF, sample_bytes(&errand->out));
        TRY(ways[errand->reached](errand, error));
        memcpy(errand->results[errand->reached], errand->out.data, sample_bytes(&errand->out));
    }
    return ATTND_OK;
}

void errand_verify(struct errand *errand)
{
    attnd_tensor q = rows_at(errand->plain_q, ERRAND_QUERIES), k = rows_at(errand->plain_kv[0], ERRAND_KEYS),
                 v = rows_at(errand->plain_kv[1], ERRAND_KEYS);

    for (enum way way = 0; way < errand->reached; way++) {
        attnd_tensor out = rows_at(errand->results[way], ERRAND_QUERIES);

        sample_verify_op(&(attnd_op){sizeof(attnd_op), .q = &q, .k = &k, .v = &v, .out = &out});
    }
    if (errand->reached > WAY_TRAINED) {
        struct backward backward;

        backward_init(&backward, errand, rows_at(errand->results[WAY_TRAINED], ERRAND_QUERIES));
        sample_verify_op(&backward.op);
    }
}

void errand_complete(const char *socket)
{
    struct errand errand;

    ASSERT_OK(errand_open(&errand, socket, (uint64_t)getpid(), &error));
    ASSERT_OK(errand_run(&errand, &error));
    errand_verify(&errand);
    attnd_disconnect(errand.client);
}
