/* The daemon's KV caches, on the daemon that $ATTND_SOCKET names, whose quota of device memory is small. Each
 * sequence is mirrored in plain tensors, and each result is compared with the float64 reference over that
 * mirror. */
#include <math.h>
#include <signal.h>
#include <string.h>

#include "base/macros.h"
#include "reference/element.h"
#include "tests/support/sample.h"

enum {
    LAYERS = 2,
    HEADS = 4,
    KV_HEADS = 2,
    DIM = 40,
    DIM_V = 24,
    MOST = 400
};
#define PAGE_BYTES (64 * KV_HEADS * (DIM + DIM_V) * 2)

struct mirror {
    attnd_sequence *sequence;
    int64_t lengths[LAYERS];
    uint16_t k[LAYERS][MOST][KV_HEADS][DIM], v[LAYERS][MOST][KV_HEADS][DIM_V];
};

/* An op that appends `rows` tokens to each of its sequences, and attends from them. */
struct step {
    attnd_tensor q, out, k_new, v_new;
    attnd_sequence *sequences[4];
    struct mirror *mirrors[4];
    attnd_op op;
};

static attnd_client *client;
static struct mirror first, second, third;

static void mirror_init(struct mirror *mirror)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, LAYERS, KV_HEADS, DIM, DIM_V};

    memset(mirror->lengths, 0, sizeof mirror->lengths);
    ASSERT_OK(attnd_sequence_new(client, NULL, &shape, &mirror->sequence, &error));
}

static void start(void)
{
    ASSERT_OK(attnd_connect(NULL, &client, &error));
    mirror_init(&first);
}

static void step_init(struct step *step, attnd_dtype dtype, int64_t rows, struct mirror *const mirrors[])
{
    uint32_t count = 0;

    for (; mirrors[count]; count++) {
        step->mirrors[count] = mirrors[count];
        step->sequences[count] = mirrors[count]->sequence;
    }
    step->q = sample_tensor(client, dtype, 4, (int64_t[]){count, rows, HEADS, DIM});
    step->out = sample_tensor(client, dtype, 4, (int64_t[]){count, rows, HEADS, DIM_V});
    step->k_new = sample_tensor(client, dtype, 4, (int64_t[]){count, rows, KV_HEADS, DIM});
    step->v_new = sample_tensor(client, dtype, 4, (int64_t[]){count, rows, KV_HEADS, DIM_V});
    step->op = (attnd_op){sizeof step->op,
                          .q = &step->q,
                          .out = &step->out,
                          .causal = true,
                          .sequences = step->sequences,
                          .sequence_count = count,
                          .k_new = &step->k_new,
                          .v_new = &step->v_new};
}

#define MIRRORS(...) ((struct mirror *const[]){__VA_ARGS__, NULL})

/* One sequence's part of a dense tensor. */
static attnd_tensor batch_of(const attnd_tensor *tensor, int64_t index)
{
    attnd_tensor part = *tensor;

    part.shape[0] = 1;
    part.data = (char *)tensor->data + index * tensor->strides[0] * (int64_t)attnd_dtype_size(tensor->dtype);
    return part;
}

/* Copies a tensor to bf16 at `data`, and describes the copy. */
static attnd_tensor to_bf16(attnd_tensor from, void *data)
{
    attnd_tensor to = attnd_tensor_dense(ATTND_BF16, from.rank, from.shape);

    to.data = data;
    for (int64_t i = 0; i < element_count(&from); i++)
        element_set(&to, i, element_get(&from, i));
    return to;
}

static void mirror_append(struct mirror *mirror, uint32_t layer, attnd_tensor k_new, attnd_tensor v_new)
{
    to_bf16(k_new, mirror->k[layer][mirror->lengths[layer]]);
    to_bf16(v_new, mirror->v[layer][mirror->lengths[layer]]);
    mirror->lengths[layer] += k_new.shape[1];
}

/* `op` gives the options. */
static void mirror_verify(struct mirror *mirror, attnd_op op, attnd_tensor q, attnd_tensor out)
{
    static uint16_t rounded_q[MOST][HEADS][DIM];
    int64_t length = mirror->lengths[op.layer], reported;
    attnd_tensor k = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, length, KV_HEADS, DIM});
    attnd_tensor v = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, length, KV_HEADS, DIM_V});

    ASSERT_OK(attnd_sequence_length(mirror->sequence, op.layer, &reported, &error));
    ck_assert_int_eq(reported, length);
    k.data = mirror->k[op.layer];
    v.data = mirror->v[op.layer];
    q = to_bf16(q, rounded_q);
    op.q = &q;
    op.k = &k;
    op.v = &v;
    op.out = &out;
    op.sequences = NULL;
    op.sequence_count = op.layer = 0;
    op.k_new = op.v_new = op.cu_seqlens_q = NULL;
    sample_verify_op(&op);
}

/* For a step that has just succeeded. */
static void step_verify(struct step *step)
{
    for (uint32_t i = 0; i < step->op.sequence_count; i++) {
        if (step->op.k_new)
            mirror_append(step->mirrors[i], step->op.layer, batch_of(&step->k_new, i),
                          batch_of(&step->v_new, i));
        mirror_verify(step->mirrors[i], step->op, batch_of(&step->q, i), batch_of(&step->out, i));
    }
}

static void step_run(struct step *step)
{
    ASSERT_OK(attnd_run(client, &step->op, NULL, &error));
    step_verify(step);
}

static void grow(struct mirror *mirror, uint32_t layer, int64_t rows)
{
    struct step step;

    step_init(&step, ATTND_BF16, rows, MIRRORS(mirror));
    step.op.layer = layer;
    step_run(&step);
}

static uint64_t used_bytes(void)
{
    return status_number(client, "devices.0.used_bytes");
}

START_TEST(appends_cross_page_edges_in_each_layer)
{
    static const int64_t chunks[] = {1, 62, 1, 1, 130, 61, 1};

    start();
    for (size_t i = 0; i < ARRAY_SIZE(chunks); i++) {
        grow(&first, 0, chunks[i]);
        grow(&first, 1, chunks[ARRAY_SIZE(chunks) - 1 - i]);
    }
    ck_assert_uint_gt(used_bytes(), 0);
    attnd_sequence_free(first.sequence);
    ck_assert_uint_eq(used_bytes(), 0);
}
END_TEST

START_TEST(a_batch_may_hold_an_empty_sequence)
{
    struct step step;

    start();
    mirror_init(&second);
    mirror_init(&third);
    grow(&first, 0, 150);
    grow(&third, 0, 7);
    step_init(&step, ATTND_BF16, 1, MIRRORS(&first, &second, &third));
    step.op.k_new = step.op.v_new = NULL;
    step_run(&step);
    step_init(&step, ATTND_BF16, 3, MIRRORS(&first, &second, &third));
    step_run(&step);
}
END_TEST

START_TEST(packed_chunks_append_different_counts)
{
    static const int32_t offsets[] = {0, 70, 70, 75};
    struct mirror *mirrors[] = {&first, &second, &third, NULL};
    struct step step;

    start();
    mirror_init(&second);
    mirror_init(&third);
    grow(&third, 0, 60);
    step_init(&step, ATTND_BF16, 25, mirrors);

    attnd_tensor table = sample_tensor(client, ATTND_INT32, 1, (int64_t[]){4});
    attnd_tensor *dense[] = {&step.q, &step.out, &step.k_new, &step.v_new}, packed[4], rows[4];
    memcpy(table.data, offsets, sizeof offsets);
    for (int t = 0; t < 4; t++) {
        packed[t] =
            attnd_tensor_dense(ATTND_BF16, 3, (int64_t[]){75, dense[t]->shape[2], dense[t]->shape[3]});
        packed[t].buffer = dense[t]->buffer;
    }
    step.op.q = &packed[0];
    step.op.out = &packed[1];
    step.op.k_new = &packed[2];
    step.op.v_new = &packed[3];
    step.op.cu_seqlens_q = &table;
    ASSERT_OK(attnd_run(client, &step.op, NULL, &error));

    for (int i = 0; i < 3; i++) {
        for (int t = 0; t < 4; t++) {
            rows[t] = batch_of(dense[t], 0);
            rows[t].shape[1] = offsets[i + 1] - offsets[i];
            rows[t].data = (uint16_t *)rows[t].data + offsets[i] * rows[t].strides[1];
        }
        mirror_append(mirrors[i], 0, rows[2], rows[3]);
        mirror_verify(mirrors[i], step.op, rows[0], rows[1]);
    }
}
END_TEST

START_TEST(fp32_callers_use_a_16_bit_cache)
{
    struct step step;

    start();
    step_init(&step, ATTND_FP32, 90, MIRRORS(&first));
    step_run(&step);
    step_init(&step, ATTND_FP32, 1, MIRRORS(&first));
    step_run(&step);
}
END_TEST

START_TEST(forward_options_apply)
{
    struct step step;

    start();
    grow(&first, 0, 140);

    attnd_tensor sinks = sample_tensor(client, ATTND_FP32, 1, (int64_t[]){HEADS});
    attnd_tensor bias = sample_tensor(client, ATTND_BF16, 3, (int64_t[]){HEADS, 2, 142});
    step_init(&step, ATTND_BF16, 2, MIRRORS(&first));
    step.op.window_left = 100;
    step.op.softcap = 3;
    step.op.sinks = &sinks;
    step.op.bias = &bias;
    step.op.dropout = 0.25;
    step_run(&step);
    ASSERT_FAILS(attnd_run(client, &step.op, NULL, &error), ATTND_INVALID,
                 "sequences: number 0 would have 144 tokens");
    grow(&first, 0, 1);
}
END_TEST

START_TEST(truncated_rows_do_not_reach_the_output)
{
    struct step poison;

    start();
    grow(&first, 0, 70);
    grow(&first, 1, 5);
    step_init(&poison, ATTND_BF16, 100, MIRRORS(&first));
    for (int64_t i = 0; i < element_count(&poison.k_new); i++)
        element_set(&poison.k_new, i, NAN);
    for (int64_t i = 0; i < element_count(&poison.v_new); i++)
        element_set(&poison.v_new, i, NAN);
    poison.op = (attnd_op){sizeof poison.op,    ATTND_APPEND,           .sequences = poison.sequences,
                           .sequence_count = 1, .k_new = &poison.k_new, .v_new = &poison.v_new};
    ASSERT_OK(attnd_run(client, &poison.op, NULL, &error));
    ASSERT_OK(attnd_sequence_truncate(first.sequence, 70, &error));
    grow(&first, 0, 1);
    grow(&first, 0, 40);
    grow(&first, 1, 1);
}
END_TEST

START_TEST(a_fork_shares_pages_until_it_writes)
{
    start();
    grow(&first, 0, 300);

    uint64_t before = used_bytes();
    second = third = first;
    ASSERT_OK(attnd_sequence_fork(first.sequence, &second.sequence, &error));
    ASSERT_OK(attnd_sequence_fork(first.sequence, &third.sequence, &error));
    ck_assert_uint_eq(used_bytes(), before);

    struct step step;
    step_init(&step, ATTND_BF16, 2, MIRRORS(&first, &second));
    step_run(&step);
    step_run(&step);
    ASSERT_OK(attnd_sequence_truncate(second.sequence, 100, &error));
    second.lengths[0] = 100;
    grow(&second, 0, 5);
    attnd_sequence_free(first.sequence);
    grow(&third, 0, 1);
}
END_TEST

START_TEST(a_published_prompt_is_held_once)
{
    attnd_sequence *forks[12];

    start();
    grow(&first, 0, 390);
    ASSERT_OK(attnd_sequence_publish(first.sequence, "prompt", &error));
    ASSERT_FAILS(attnd_sequence_publish(first.sequence, "prompt", &error), ATTND_EXISTS,
                 "name: \"prompt\" is taken");
    second = first;
    grow(&first, 0, 3);

    attnd_client *publisher = client;
    uint64_t before = used_bytes();
    ASSERT_OK(attnd_connect(NULL, &client, &error));
    for (size_t i = 0; i < ARRAY_SIZE(forks); i++)
        ASSERT_OK(attnd_sequence_open(client, NULL, "prompt", &forks[i], &error));
    ck_assert_uint_eq(used_bytes(), before);

    attnd_disconnect(publisher);
    ASSERT_EVENTUALLY(status_count(client, "clients") == 1);
    ASSERT_FAILS(attnd_sequence_open(client, NULL, "prompt", &second.sequence, &error), ATTND_NOT_FOUND,
                 "name:");
    second.sequence = forks[5];
    grow(&second, 0, 1);
    for (size_t i = 0; i < ARRAY_SIZE(forks); i++)
        attnd_sequence_free(forks[i]);
    ASSERT_EVENTUALLY(used_bytes() == 0);
}
END_TEST

START_TEST(a_prepared_step_appends_on_every_run)
{
    attnd_prepared *prepared;
    struct step step;

    start();
    grow(&first, 1, 60);
    step_init(&step, ATTND_BF16, 1, MIRRORS(&first));
    step.op.layer = 1;
    ASSERT_OK(attnd_prepare(client, &step.op, &prepared, &error));
    for (int i = 0; i < 8; i++) {
        element_set(&step.v_new, 0, i);
        ASSERT_OK(attnd_prepared_run(prepared, NULL, &error));
        step_verify(&step);
    }
}
END_TEST

/* The failure is found by the server, by the worker, or by the clock, and the follower may be sent before or
 * after it. */
START_TEST(a_failed_append_fails_its_followers)
{
    static const attnd_status causes[] = {ATTND_INVALID, ATTND_INVALID, ATTND_DEADLINE};
    struct step bad, good, unrelated;
    attnd_request *requests[3];

    start();
    mirror_init(&second);
    grow(&first, 0, 10);
    step_init(&good, ATTND_BF16, 1, MIRRORS(&first));
    step_init(&unrelated, ATTND_BF16, 1, MIRRORS(&second));
    for (size_t round = 0; round < 2 * ARRAY_SIZE(causes); round++) {
        step_init(&bad, ATTND_BF16, 100, MIRRORS(&first));
        bad.op.softcap = round / 2 == 0 ? -1 : 0;
        bad.op.max_seqlen_k = round / 2 == 1 ? 50 : 0;
        bad.op.deadline_us = round / 2 == 2;
        ASSERT_OK(attnd_submit(client, &bad.op, &requests[0], &error));
        if (round % 2)
            ASSERT_EVENTUALLY(attnd_finished(client) == requests[0]);
        ASSERT_OK(attnd_submit(client, &good.op, &requests[1], &error));
        ASSERT_OK(attnd_submit(client, &unrelated.op, &requests[2], &error));
        ASSERT_FAILS(attnd_wait(requests[0], -1, NULL, &error), causes[round / 2], "");
        ASSERT_FAILS(attnd_wait(requests[1], -1, NULL, &error), ATTND_DEPENDENCY, "an append ahead");
        ASSERT_OK(attnd_wait(requests[2], -1, NULL, &error));
        step_verify(&unrelated);
        step_run(&good);
    }
}
END_TEST

START_TEST(a_failure_that_was_seen_does_not_spread_to_a_later_batch)
{
    struct step bad, ahead, both;
    attnd_request *request;

    start();
    mirror_init(&second);
    step_init(&bad, ATTND_BF16, 1, MIRRORS(&first));
    step_init(&ahead, ATTND_BF16, 1, MIRRORS(&second));
    step_init(&both, ATTND_BF16, 1, MIRRORS(&first, &second));
    bad.op.softcap = -1;
    ASSERT_FAILS(attnd_run(client, &bad.op, NULL, &error), ATTND_INVALID, "softcap");
    ASSERT_OK(attnd_submit(client, &ahead.op, &request, &error));
    ASSERT_OK(attnd_run(client, &both.op, NULL, &error));
    ASSERT_OK(attnd_wait(request, -1, NULL, &error));
    mirror_append(&second, 0, ahead.k_new, ahead.v_new);
    step_verify(&both);
}
END_TEST

START_TEST(a_call_that_fails_has_appended_nothing)
{
    attnd_result sizeless = {0};
    attnd_prepared *prepared;
    attnd_request *request;
    struct step step;

    start();
    step_init(&step, ATTND_BF16, 1, MIRRORS(&first));
    ASSERT_OK(attnd_prepare(client, &step.op, &prepared, &error));
    ASSERT_FAILS(attnd_run(client, &step.op, &sizeless, &error), ATTND_INVALID, "result: size is 0");
    ASSERT_FAILS(attnd_prepared_run(prepared, &sizeless, &error), ATTND_INVALID, "result: size is 0");
    ASSERT_OK(attnd_submit(client, &step.op, &request, &error));
    ASSERT_OK(attnd_wait(request, -1, &sizeless, &error));
    step_verify(&step);
}
END_TEST

START_TEST(a_growing_pool_leaves_room_in_the_quota)
{
    attnd_buffer *buffer;
    struct step step;
    uint64_t limit;

    start();
    ASSERT_OK(attnd_get_limit(client, "device_bytes", &limit, &error));
    step_init(&step, ATTND_BF16, 256, MIRRORS(&first));
    step.op = (attnd_op){sizeof step.op,      ATTND_APPEND,         .sequences = step.sequences,
                         .sequence_count = 1, .k_new = &step.k_new, .v_new = &step.v_new};
    for (uint64_t bytes = 0; bytes < limit * 5 / 8; bytes += 4 * PAGE_BYTES)
        ASSERT_OK(attnd_run(client, &step.op, NULL, &error));
    ASSERT_OK(attnd_buffer_new_device(client, NULL, limit / 4, &buffer, &error));
}
END_TEST

/* A card copies the whole cache in and out for each. */
START_TEST(appends_from_several_queues_to_one_host_cache_all_arrive)
{
    enum {
        QUEUES = 4,
        ROUNDS = 8
    };
    attnd_request *requests[QUEUES * ROUNDS];
    attnd_queue *queues[QUEUES];

    start();
    for (int i = 0; i < QUEUES; i++)
        ASSERT_OK(attnd_queue_new(client, NULL, ATTND_BULK, &queues[i], &error));

    const int64_t shape[] = {(int64_t)QUEUES * ROUNDS, 16, 1, DIM};
    attnd_tensor k = sample_tensor(client, ATTND_BF16, 4, shape),
                 v = sample_tensor(client, ATTND_BF16, 4, shape);
    attnd_tensor row = sample_tensor(client, ATTND_BF16, 4, (int64_t[]){1, 1, 1, DIM});
    attnd_tensor zero = sample_tensor(client, ATTND_INT32, 1, (int64_t[]){1});
    for (int page = 0; page < QUEUES * ROUNDS; page++) {
        attnd_tensor table = sample_tensor(client, ATTND_INT32, 2, (int64_t[]){1, 1});
        attnd_op op = {
            sizeof op,     ATTND_APPEND,       queues[page % QUEUES], .k = &k, .v = &v, .k_new = &row,
            .v_new = &row, .k_lengths = &zero, .block_table = &table};

        *(int32_t *)table.data = page;
        ASSERT_OK(attnd_submit(client, &op, &requests[page], &error));
    }
    for (int page = 0; page < QUEUES * ROUNDS; page++)
        ASSERT_OK(attnd_wait(requests[page], -1, NULL, &error));
    for (int page = 0; page < QUEUES * ROUNDS; page++) {
        ck_assert_mem_eq(batch_of(&k, page).data, row.data, sample_bytes(&row));
        ck_assert_mem_eq(batch_of(&v, page).data, row.data, sample_bytes(&row));
    }
}
END_TEST

START_TEST(an_append_to_a_full_pool_changes_nothing)
{
    uint64_t limit;
    attnd_buffer *filler;
    struct step step;

    start();
    grow(&first, 0, 60);
    ASSERT_OK(attnd_get_limit(client, "device_bytes", &limit, &error));
    ASSERT_OK(attnd_buffer_new_device(client, NULL, limit - used_bytes() - 3 * PAGE_BYTES, &filler, &error));

    uint64_t before = used_bytes();
    step_init(&step, ATTND_BF16, 3000, MIRRORS(&first));
    ASSERT_FAILS(attnd_run(client, &step.op, NULL, &error), ATTND_QUOTA, "--user-device-bytes");
    ck_assert_uint_eq(used_bytes(), before);
    attnd_buffer_free(filler);
    grow(&first, 0, 10);
}
END_TEST

START_TEST(misuse_is_refused_by_name)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_INT32, 1, 1, 8, 0};
    attnd_sequence *none;
    struct step step;
    int64_t length;

    start();
    ASSERT_FAILS(attnd_sequence_new(client, NULL, &shape, &none, &error), ATTND_INVALID, "dtype:");
    shape = (attnd_sequence_shape){sizeof shape, ATTND_FP16, 1, 1, 577, 0};
    ASSERT_FAILS(attnd_sequence_new(client, NULL, &shape, &none, &error), ATTND_INVALID, "head_dim: is 577");
    ASSERT_FAILS(attnd_sequence_length(first.sequence, LAYERS, &length, &error), ATTND_INVALID,
                 "layer: is 2");
    ASSERT_FAILS(attnd_sequence_truncate(first.sequence, -1, &error), ATTND_INVALID, "length: is -1");

    step_init(&step, ATTND_BF16, 1, MIRRORS(&first, &first));
    ASSERT_FAILS(attnd_run(client, &step.op, NULL, &error), ATTND_INVALID,
                 "sequences: numbers 0 and 1 are the same");
    step_init(&step, ATTND_FP16, 1, MIRRORS(&first));
    ASSERT_FAILS(attnd_run(client, &step.op, NULL, &error), ATTND_INVALID,
                 "q: dtype is fp16 but the sequence's is bf16");
    step_init(&step, ATTND_BF16, 1, MIRRORS(&first));
    ASSERT_OK(attnd_check(client, &step.op, &error));
    ASSERT_OK(attnd_queue_new(client, NULL, ATTND_BULK, &step.op.queue, &error));
    ASSERT_FAILS(attnd_run(client, &step.op, NULL, &error), ATTND_INVALID,
                 "sequences: all must belong to the op's queue");

    attnd_request *request;
    shape = (attnd_sequence_shape){sizeof shape, ATTND_BF16, LAYERS, KV_HEADS, DIM, DIM_V};
    ASSERT_OK(attnd_sequence_new(client, step.op.queue, &shape, &second.sequence, &error));
    step_init(&step, ATTND_BF16, 1, MIRRORS(&first, &second));
    ASSERT_FAILS(attnd_submit(client, &step.op, &request, &error), ATTND_INVALID, "different queues");
    grow(&first, 0, 1);
}
END_TEST

START_TEST(a_killed_client_leaves_nothing)
{
    pid_t victim = process_fork((uid_t)-1);

    if (victim == 0) {
        attnd_request *request;
        struct step step;

        start();
        grow(&first, 0, 100);
        ASSERT_OK(attnd_sequence_publish(first.sequence, "abandoned", &error));
        step_init(&step, ATTND_BF16, 200, MIRRORS(&first));
        for (int i = 0; i < 5; i++)
            ASSERT_OK(attnd_submit(client, &step.op, &request, &error));
        raise(SIGKILL);
    }
    ck_assert_int_eq(process_wait(victim), 128 + SIGKILL);
    ASSERT_OK(attnd_connect(NULL, &client, &error));
    ASSERT_EVENTUALLY(used_bytes() == 0 && status_number(client, "users.0.held.handles") == 2);
}
END_TEST

int main(void)
{
    return harness_run(
        "cache",
        (const TTest *[]){appends_cross_page_edges_in_each_layer, a_batch_may_hold_an_empty_sequence,
                          packed_chunks_append_different_counts, fp32_callers_use_a_16_bit_cache,
                          forward_options_apply, truncated_rows_do_not_reach_the_output,
                          a_fork_shares_pages_until_it_writes, a_published_prompt_is_held_once,
                          a_prepared_step_appends_on_every_run, a_failed_append_fails_its_followers,
                          a_failure_that_was_seen_does_not_spread_to_a_later_batch,
                          a_call_that_fails_has_appended_nothing, a_growing_pool_leaves_room_in_the_quota,
                          appends_from_several_queues_to_one_host_cache_all_arrive,
                          an_append_to_a_full_pool_changes_nothing, misuse_is_refused_by_name,
                          a_killed_client_leaves_nothing, NULL});
}
