#include "tests/prefix/toy.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "proto/op/error.h"

#define V_OFFSET (PAGE_BYTES / 2)
#define ROW_BYTES (DIM * sizeof(uint16_t))

const attnd_sequence_shape toy_shape = {sizeof toy_shape, ATTND_BF16, LAYERS, 1, DIM, DIM};

void toy_init(struct toy *toy, attnd_client *client, uint8_t number)
{
    toy->client = client;
    toy->model = (attnd_model){.size = sizeof toy->model, .name = "toy"};
    toy->model.digest[ATTND_DIGEST_BYTES - 1] = number;
    toy_branch(toy, 0, 0);
}

/* Variants differ only in the high bits, which a key must cover too. */
void toy_branch(struct toy *toy, int64_t from, int64_t variant)
{
    for (int64_t i = from; i < MOST_TOKENS; i++)
        toy->tokens[i] = i % PAGE + (variant << 40);
}

attnd_sequence *toy_match(const struct toy *toy, int64_t count, int64_t *length)
{
    attnd_sequence *sequence;
    int64_t found;

    ASSERT_OK(attnd_sequence_match(toy->client, NULL, &toy_shape, &toy->model, toy->tokens, count, &sequence,
                                   &found, &error));
    if (length)
        *length = found;
    return sequence;
}

int64_t toy_cached(const struct toy *toy, int64_t count)
{
    int64_t length;
    attnd_sequence *sequence = toy_match(toy, count, &length);

    toy_check(toy, sequence, toy->model.window ? MAX(length - toy->model.window, 0) : 0, length);
    attnd_sequence_free(sequence);
    return length;
}

static uint64_t mix(uint64_t state, uint64_t value)
{
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL + 1;
    return state ^ state >> 29;
}

/* Each is in [1, 2). */
void toy_values(const struct toy *toy, uint32_t layer, int64_t from, int64_t to, uint16_t *rows)
{
    uint64_t state = mix(toy->model.digest[ATTND_DIGEST_BYTES - 1], (uint64_t)layer << 8);

    for (int64_t i = 0; i < to; i++) {
        state = mix(state, (uint64_t)toy->tokens[i]);
        for (unsigned column = 0; i >= from && column < DIM; column++)
            *rows++ = (uint16_t)(0x3F80 | mix(state, column) >> 57);
    }
}

void toy_fill_page(const struct toy *toy, uint32_t layer, int64_t page, int64_t from, int64_t to, void *bytes)
{
    from = MAX(from, page * PAGE);
    to = MIN(to, (page + 1) * PAGE);

    char *keys = (char *)bytes + (size_t)(from % PAGE) * ROW_BYTES;
    memset(keys, 0, (size_t)(to - from) * ROW_BYTES);
    toy_values(toy, layer, from, to, (uint16_t *)(void *)(keys + V_OFFSET));
}

void toy_check_page(const struct toy *toy, uint32_t layer, int64_t page, int64_t from, int64_t to,
                    const void *bytes)
{
    uint16_t expected[PAGE_BYTES / sizeof(uint16_t)];

    memcpy(expected, bytes, PAGE_BYTES);
    toy_fill_page(toy, layer, page, from, to, expected);
    if (memcmp(expected, bytes, PAGE_BYTES) != 0)
        ck_abort_msg("page %d of layer %u is not this prompt's", (int)page, layer);
}

static attnd_buffer *read_pages(const struct toy *toy, attnd_sequence *sequence, int64_t first, int64_t count,
                                int64_t capacity)
{
    attnd_buffer *buffer;

    ASSERT_OK(attnd_buffer_new(toy->client, (uint64_t)MAX(capacity, 1) * BLOCK_BYTES, &buffer, &error));
    ASSERT_OK(attnd_sequence_read(sequence, first, count, buffer, 0, &error));
    return buffer;
}

void toy_write(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to)
{
    const int64_t first = from / PAGE, count = to > from ? DIV_UP(to, PAGE) - first : 0;

    ASSERT_OK(attnd_sequence_reserve(sequence, to, NULL, &error));

    attnd_buffer *buffer = read_pages(toy, sequence, first, from % PAGE != 0, count);
    char *bytes = attnd_buffer_data(buffer);
    for (int64_t page = first; page < first + count; page++)
        for (uint32_t layer = 0; layer < LAYERS; layer++, bytes += PAGE_BYTES)
            toy_fill_page(toy, layer, page, from, to, bytes);
    ASSERT_OK(attnd_sequence_write(sequence, first, count, buffer, 0, &error));
    attnd_buffer_free(buffer);
}

void toy_check(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to)
{
    const int64_t first = from / PAGE, count = DIV_UP(to, PAGE) - first;
    attnd_buffer *buffer = read_pages(toy, sequence, first, count, count);
    const char *bytes = attnd_buffer_data(buffer);

    for (int64_t page = first; page < first + count; page++)
        for (uint32_t layer = 0; layer < LAYERS; layer++, bytes += PAGE_BYTES)
            toy_check_page(toy, layer, page, from, to, bytes);
    attnd_buffer_free(buffer);
}

void toy_cache(const struct toy *toy, int64_t count)
{
    int64_t length;
    attnd_sequence *sequence = toy_match(toy, count, &length);

    toy_write(toy, sequence, length, count);
    ASSERT_OK(attnd_sequence_seal(sequence, count, toy->tokens, count, &error));
    attnd_sequence_free(sequence);
}

static attnd_tensor rows_at(attnd_dtype dtype, int64_t rows, void *data)
{
    attnd_tensor tensor = attnd_tensor_dense(dtype, 4, (int64_t[]){1, rows, 1, DIM});

    tensor.data = data;
    return tensor;
}

void toy_append(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to)
{
    static uint16_t zeros[MOST_TOKENS * DIM], values[MOST_TOKENS * DIM];
    const attnd_tensor k = rows_at(ATTND_BF16, to - from, zeros), v = rows_at(ATTND_BF16, to - from, values);
    attnd_op op = {sizeof op,           ATTND_APPEND, .sequences = &sequence,
                   .sequence_count = 1, .k_new = &k,  .v_new = &v};

    for (; op.layer < LAYERS; op.layer++) {
        toy_values(toy, op.layer, from, to, values);
        ASSERT_OK(attnd_run(toy->client, &op, NULL, &error));
    }
}

/* Every weight is exactly 1, and the sums are exact in fp32. */
void toy_check_mean(const struct toy *toy, uint32_t layer, int64_t from, int64_t to, const float out[DIM])
{
    static uint16_t values[MOST_TOKENS][DIM];

    toy_values(toy, layer, from, to, values[0]);
    for (unsigned column = 0; column < DIM; column++) {
        double sum = 0;

        for (int64_t i = 0; i < to - from; i++)
            sum += 1 + (values[i][column] & 0x7F) / 128.0;
        if (!(fabs(out[column] - sum / (double)(to - from)) < 1e-5))
            ck_abort_msg("column %u is %.7f, and not %.7f", column, out[column], sum / (double)(to - from));
    }
}

attnd_status toy_attend(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to,
                        attnd_error *error)
{
    uint16_t query[DIM] = {0};
    float result[DIM];
    const attnd_tensor q = rows_at(ATTND_BF16, 1, query), out = rows_at(ATTND_FP32, 1, result);
    const attnd_op op = {
        .size = sizeof op,
        .q = &q,
        .out = &out,
        .sequences = &sequence,
        .sequence_count = 1,
        .layer = LAYERS - 1,
        .window_left = from > 0 ? to - 1 - from : -1,
        .has_window_left = true,
    };

    TRY(attnd_run(toy->client, &op, NULL, error));
    toy_check_mean(toy, op.layer, from, to, result);
    return ATTND_OK;
}
