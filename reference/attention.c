#include "reference/attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "proto/op/error.h"
#include "reference/element.h"
#include "reference/philox.h"
#include "reference/quantize.h"

#define MAX_DIM 576
#define LANES 4

/* The inner loops spell out their vectors, which no compiler finds once a sanitizer has instrumented them. */
typedef double lanes __attribute__((vector_size(LANES * sizeof(double)), aligned(sizeof(double)), may_alias));
typedef float narrow_lanes __attribute__((vector_size(LANES * sizeof(float))));

/* What one query makes of one key. */
struct score {
    double value;       /* -inf: not seen */
    double cap_slope;   /* the derivative of the softcap */
    double probability; /* before dropout */
    double kept;        /* 0, or 1 / (1 - p) */
};

/* One KV head of one sequence. The matrices have a row for each key. */
struct keys {
    const struct problem *problem;
    struct sequence sequence;
    int64_t head, dim, dim_v;
    double *k, *v, *dk, *dv;
    struct score *scores;
};

struct query {
    int64_t index;
    struct place place; /* in q, and in what is shaped like it */
    double q[MAX_DIM], out[MAX_DIM];
    double sink_probability;
};

/* Several sums side by side, since one would make each addition wait for the last. */
static double dot(const struct problem *problem, const double *a, const double *b, int64_t count)
{
    const lanes *a_lanes = (const lanes *)a, *b_lanes = (const lanes *)b;
    int64_t whole = count / LANES;
    lanes sums = {0};
    double sum = 0;

    if (problem->options->digits) {
        narrow_lanes narrow_sums = {0};

        for (int64_t i = 0; i < whole; i++)
            narrow_sums += __builtin_convertvector(a_lanes[i] * b_lanes[i], narrow_lanes);
        sums = __builtin_convertvector(narrow_sums, lanes);
    } else {
        for (int64_t i = 0; i < whole; i++)
            sums += a_lanes[i] * b_lanes[i];
    }
    for (int64_t i = whole * LANES; i < count; i++)
        sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return problem_round(problem, sum);
}

static void add_scaled(double *sum, double factor, const double *row, int64_t count)
{
    int64_t whole = count / LANES;

    for (int64_t i = 0; i < whole; i++)
        ((lanes *)sum)[i] += factor * ((const lanes *)row)[i];
    for (int64_t i = whole * LANES; i < count; i++)
        sum[i] += factor * row[i];
}

static void add_row(const struct operand *operand, struct place place, const double *row)
{
    for (place.column = 0; place.column < operand->size.column; place.column++)
        operand_add(operand, place, row[place.column]);
}

/* An fp32 op over a 16-bit cache computes on values that are rounded to the cache's type. */
static void load_rounded(const struct problem *problem, const struct operand *operand, struct place place,
                         double *row)
{
    attnd_dtype dtype = problem->op->k->dtype;

    operand_load_row(operand, place, row);
    if (operand->tensor->dtype == dtype || problem->op->k_scale)
        return;
    for (int64_t i = 0; i < operand->size.column; i++) {
        uint32_t stored;

        element_store(dtype, &stored, row[i]);
        row[i] = element_load(dtype, &stored);
    }
}

static struct place key_place(const struct keys *keys, int64_t key)
{
    const struct problem *problem = keys->problem;
    struct place place = {keys->sequence.index, keys->head, keys->sequence.k_first + key, 0};

    if (problem->block_table.tensor) {
        struct place entry = {.batch = place.batch, .column = place.row / problem->k.size.row};

        place.batch = (int64_t)operand_load(&problem->block_table, entry);
        place.row %= problem->k.size.row;
    }
    return place;
}

/* Turns a key and its value into what an 8-bit cache stands for. They hold codes, or if they are new what is
 * to be appended. */
static void key_dequantize(const struct keys *keys, int64_t key)
{
    const struct problem *problem = keys->problem;
    const attnd_op *op = problem->op;
    double *k = keys->k + key * keys->dim, *v = keys->v + key * keys->dim_v;
    double k_scale = operand_load(&problem->k_scale, key_place(keys, key));
    double v_scale = operand_load(&problem->v_scale, key_place(keys, key));

    if (key >= keys->sequence.cached) {
        bool are_own = op->k_scale->rank > 1;

        if (are_own) {
            k_scale = quantize_scale(op->k->dtype, k, keys->dim);
            v_scale = op->v_scale ? quantize_scale(op->k->dtype, v, keys->dim_v) : k_scale;
        }
        quantize_row(op->k->dtype, k, keys->dim, k_scale, are_own);
        quantize_row(op->k->dtype, v, keys->dim_v, v_scale, are_own);
    }
    for (int64_t i = 0; i < keys->dim; i++)
        k[i] *= k_scale;
    for (int64_t i = 0; i < keys->dim_v; i++)
        v[i] *= v_scale;
}

static void keys_load(struct keys *keys)
{
    const struct problem *problem = keys->problem;
    const struct sequence *sequence = &keys->sequence;

    for (int64_t key = 0; key < sequence->keys; key++) {
        bool cached = key < sequence->cached;
        struct place appended = {sequence->index, keys->head, sequence->q_first + key - sequence->cached, 0};
        struct place place = cached ? key_place(keys, key) : appended;

        load_rounded(problem, cached ? &problem->k : &problem->k_new, place, keys->k + key * keys->dim);
        load_rounded(problem, cached ? &problem->v : &problem->v_new, place, keys->v + key * keys->dim_v);
        if (problem->op->k_scale)
            key_dequantize(keys, key);
    }
}

static bool window_allows(const attnd_op *op, int64_t ahead)
{
    int64_t left = op->has_window_left || op->window_left ? op->window_left : -1;
    int64_t right = op->causal ? 0 : op->has_window_right || op->window_right ? op->window_right : -1;

    return (left < 0 || ahead >= -left) && (right < 0 || ahead <= right);
}

static bool masks_allow(const struct problem *problem, struct place place)
{
    const attnd_op *op = problem->op;
    int64_t rows = op->block_q ? op->block_q : 128, columns = op->block_k ? op->block_k : 128;

    if (op->mask && operand_load(&problem->mask, place) == 0)
        return false;
    if (!op->block_mask)
        return true;

    struct place block = {place.batch, place.head, place.row / rows, place.column / columns};
    int64_t entry = (int64_t)operand_load(&problem->block_mask, block);
    if (op->block_mask->dtype == ATTND_BOOL || entry < 2)
        return entry != 0;
    return operand_load(&problem->partial_blocks,
                        (struct place){entry - 2, 0, place.row % rows, place.column % columns}) != 0;
}

static struct score score_of(const struct keys *keys, const struct query *query, int64_t key)
{
    const struct problem *problem = keys->problem;
    const attnd_op *op = problem->op;
    struct place place = {query->place.batch, query->place.head, query->index, key};
    int64_t ahead = keys->sequence.k_start + key - (keys->sequence.q_start + query->index);
    struct score score = {.value = -INFINITY, .cap_slope = 1, .kept = 1};

    if (!window_allows(op, ahead) || !masks_allow(problem, place))
        return score;

    double s = dot(problem, query->q, keys->k + key * keys->dim, keys->dim);
    s = problem_round(problem, s * problem->scale);
    if (op->softcap != 0) {
        double capped = problem_round(problem, tanh(problem_round(problem, s / op->softcap)));

        score.cap_slope = 1 - capped * capped;
        s = problem_round(problem, op->softcap * capped);
    }
    if (op->alibi) {
        double penalty = operand_load(&problem->alibi, place) * fabs((double)ahead);

        s = problem_round(problem, s - problem_round(problem, penalty));
    }
    if (op->bias)
        s = problem_round(problem, s + operand_load(&problem->bias, place));
    score.value = s;
    return score;
}

static void query_softmax(const struct keys *keys, struct query *query)
{
    const struct problem *problem = keys->problem;
    struct score *scores = keys->scores;
    double sink = problem->op->sinks ? operand_load(&problem->sinks, query->place) : -INFINITY;

    sink = problem_round(problem, sink);
    double max = sink;
    for (int64_t key = 0; key < keys->sequence.keys; key++) {
        scores[key] = score_of(keys, query, key);
        max = scores[key].value > max || isnan(scores[key].value) ? scores[key].value : max;
    }
    if (max == -INFINITY) {
        problem_set_stats(problem, query->place, max, 0);
        return;
    }

    double sum = exp(sink - max);
    for (int64_t key = 0; key < keys->sequence.keys; key++) {
        scores[key].probability = exp(scores[key].value - max);
        sum += scores[key].probability;
    }
    for (int64_t key = 0; key < keys->sequence.keys; key++)
        scores[key].probability = problem_round(problem, scores[key].probability / sum);
    query->sink_probability = problem_round(problem, exp(sink - max) / sum);
    problem_set_stats(problem, query->place, max, sum);
}

static void query_drop(const struct keys *keys, const struct query *query)
{
    const struct sequence *sequence = &keys->sequence;
    uint64_t head_key = problem_dropout_key(keys->problem, sequence->index, query->place.head);
    double dropout = keys->problem->op->dropout;

    for (int64_t key = 0; key < sequence->keys; key++) {
        uint16_t draw = philox_draw(head_key, sequence->q_start + query->index, sequence->k_start + key);

        keys->scores[key].kept = philox_keeps(draw, dropout) ? 1 / (1 - dropout) : 0;
    }
}

static double score_weight(const struct problem *problem, const struct score *score)
{
    return score->kept == 1 ? score->probability : problem_round(problem, score->probability * score->kept);
}

static void query_forward(const struct keys *keys, struct query *query)
{
    const struct problem *problem = keys->problem;

    load_rounded(problem, &problem->q, query->place, query->q);
    for (int64_t i = 0; problem->op->k_scale && i < keys->dim; i++)
        query->q[i] = element_round(query->q[i], element_digits(ATTND_FP16));
    query_softmax(keys, query);
    if (problem->op->dropout != 0)
        query_drop(keys, query);
    for (int64_t key = 0; key < keys->sequence.keys; key++)
        if (keys->scores[key].probability != 0)
            add_scaled(query->out, score_weight(problem, &keys->scores[key]), keys->v + key * keys->dim_v,
                       keys->dim_v);
    for (int64_t i = 0; i < keys->dim_v; i++)
        query->out[i] = problem_round(problem, query->out[i]);
    add_row(&problem->out, query->place, query->out);
}

static void query_backward(const struct keys *keys, const struct query *query)
{
    const struct problem *problem = keys->problem;
    double dout[MAX_DIM], dq[MAX_DIM] = {0}, mean = 0;

    /* The mean of the probabilities' gradients, weighted by those probabilities. */
    operand_load_row(&problem->dout, query->place, dout);
    for (int64_t i = 0; i < keys->dim_v; i++)
        mean += dout[i] * query->out[i];

    for (int64_t key = 0; key < keys->sequence.keys; key++) {
        const struct score *score = &keys->scores[key];

        if (score->probability == 0)
            continue;

        double dp = dot(problem, dout, keys->v + key * keys->dim_v, keys->dim_v) * score->kept;
        double ds = problem_round(problem, score->probability * (dp - mean));
        double ddot = problem_round(problem, ds * score->cap_slope * problem->scale);

        operand_add(&problem->dbias, (struct place){query->place.batch, query->place.head, query->index, key},
                    ds);
        add_scaled(dq, ddot, keys->k + key * keys->dim, keys->dim);
        add_scaled(keys->dk + key * keys->dim, ddot, query->q, keys->dim);
        add_scaled(keys->dv + key * keys->dim_v, score_weight(problem, score), dout, keys->dim_v);
    }
    add_row(&problem->dq, query->place, dq);
    operand_add(&problem->dsinks, query->place, problem_round(problem, -query->sink_probability * mean));
}

static void evaluate_head(const struct keys *keys, int64_t head)
{
    const struct problem *problem = keys->problem;
    const struct reference_options *options = problem->options;
    const struct sequence *sequence = &keys->sequence;
    struct query query;

    for (query.index = 0; query.index < sequence->queries; query.index++) {
        query.place = (struct place){sequence->index, head, sequence->q_first + query.index, 0};
        query.sink_probability = 0;
        memset(query.out, 0, (size_t)keys->dim_v * sizeof(double));
        query_forward(keys, &query);
        if (problem->op->kind == ATTND_BACKWARD)
            query_backward(keys, &query);
        if (options->progress) {
            double heads_done = (double)(sequence->index * problem->heads + head) +
                                (double)query.index / (double)sequence->queries;

            options->progress(options->context, heads_done / (double)(problem->batch * problem->heads));
        }
    }
}

static attnd_status evaluate_group(const struct problem *problem, struct sequence sequence, int64_t kv_head,
                                   attnd_error *error)
{
    int64_t dim = problem->k.size.column, dim_v = problem->v.size.column, rows = MAX(sequence.keys, 1);
    int64_t group = problem->heads / problem->k.size.head;
    AUTO_FREE double *k = calloc((size_t)(2 * rows * dim), sizeof *k);
    AUTO_FREE double *v = calloc((size_t)(2 * rows * dim_v), sizeof *v);
    AUTO_FREE struct score *scores = calloc((size_t)rows, sizeof *scores);

    if (!k || !v || !scores)
        return error_no_memory(error);

    struct keys keys = {problem, sequence,       kv_head,          dim,   dim_v, k,
                        v,       k + rows * dim, v + rows * dim_v, scores};
    keys_load(&keys);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
        evaluate_head(&keys, head);
    if (problem->op->kind != ATTND_BACKWARD)
        return ATTND_OK;
    for (int64_t key = 0; key < sequence.keys; key++) {
        add_row(&problem->dk, key_place(&keys, key), keys.dk + key * dim);
        add_row(&problem->dv, key_place(&keys, key), keys.dv + key * dim_v);
    }
    return ATTND_OK;
}

/* A gradient that is a sum is written even where nothing reaches it. */
static void start_sum(const struct operand *operand)
{
    if (operand->values)
        memset(operand->values, 0, (size_t)element_count(operand->tensor) * sizeof(double));
}

attnd_status attention_evaluate(const struct problem *problem, attnd_error *error)
{
    if (problem->k.size.column > MAX_DIM || problem->v.size.column > MAX_DIM)
        return error_set(error, ATTND_UNSUPPORTED, "the reference takes head dims up to %d", MAX_DIM);
    start_sum(&problem->dbias);
    start_sum(&problem->dsinks);
    for (int64_t index = 0; index < problem->batch; index++)
        for (int64_t kv_head = 0; kv_head < problem->k.size.head; kv_head++)
            TRY(evaluate_group(problem, problem_sequence(problem, index), kv_head, error));
    return ATTND_OK;
}
