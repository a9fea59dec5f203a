/* Direct mode on the daemon's pages, on the GPU of the daemon that $ATTND_SOCKET names. */
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/direct/attnd_direct.h"
#include "driver/card.h"
#include "tests/prefix/toy.h"

#define EXIT_SKIPPED 77
#define ASSERT_DRIVER(call) ck_assert_int_eq(call, DRIVER_OK)

/* What a step reads and writes, besides the pages. */
struct inputs {
    _Alignas(ATTND_WORKSPACE_ALIGNMENT) char workspace[256 * KIB];
    uint16_t zeros[DIM], value[DIM];
    float out[DIM];
    int64_t table[MOST_PAGES][LAYERS];
    int32_t length;
};

struct mapping {
    attnd_slab *slab;
    void *address;
};

static struct toy toy;
static attnd_direct *direct;
static struct card card;
static struct inputs inputs, *on_card;
static struct mapping mappings[16];
static size_t mapping_count;

static void start(void)
{
    const char *kind = getenv("ATTND_TEST_DEVICE") ?: "";
    const char *library = strncmp(kind, "standin", strlen("standin")) == 0 ? getenv("ATTND_STANDIN") : NULL;
    attnd_device device = {.size = sizeof device};
    struct context previous;
    attnd_client *client;
    uint64_t address;

    ASSERT_OK(attnd_connect(&(attnd_options){.size = sizeof(attnd_options)}, &client, &error));
    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    ASSERT_OK(attnd_queue_device(client, NULL, &device, &error));
    toy_init(&toy, client, 1);

    const attnd_direct_options options = {sizeof options, .device = device.name, .hip_library = library};
    ASSERT_OK(attnd_direct_open(&options, &direct, &error));
    ASSERT_OK(card_open(&card, device.name[0] == 'h' ? &hip_runtime : &cuda_runtime, library,
                        (unsigned)strtoul(strchr(device.name, ':') + 1, NULL, 10), false, &error));
    ASSERT_OK(card_enter(&card, &previous, &error));
    ASSERT_DRIVER(card.driver.allocate(&address, sizeof inputs));
    on_card = (struct inputs *)(uintptr_t)address;
}

static void stop(void)
{
    for (size_t i = 0; i < mapping_count; i++) {
        attnd_direct_unmap(direct, mappings[i].address);
        attnd_slab_close(mappings[i].slab);
    }
    ASSERT_DRIVER(card.driver.free((uintptr_t)on_card));
    card_close(&card);
    attnd_direct_close(direct);
    attnd_disconnect(toy.client);
}

static const struct mapping *map(attnd_sequence *sequence, uint64_t id)
{
    struct mapping *mapping = mappings;

    while (mapping < mappings + mapping_count && mapping->slab->id != id)
        mapping++;
    if (mapping == mappings + mapping_count) {
        ck_assert_int_lt(mapping_count++, ARRAY_SIZE(mappings));
        ASSERT_OK(attnd_slab_open(sequence, id, &mapping->slab, &error));
        ASSERT_OK(attnd_direct_map(direct, mapping->slab, &mapping->address, &error));
    }
    return mapping;
}

static void reserve(attnd_sequence *sequence, int64_t length)
{
    attnd_page pages[MOST_PAGES][LAYERS];

    ASSERT_OK(attnd_sequence_reserve(sequence, length, pages[0], &error));
    for (int64_t page = 0; page < DIV_UP(length, PAGE); page++) {
        for (uint32_t layer = 0; layer < LAYERS; layer++) {
            const attnd_page place = pages[page][layer];

            inputs.table[page][layer] =
                (int64_t)(((uintptr_t)map(sequence, place.slab)->address + place.offset) /
                          ATTND_PAGE_ALIGNMENT);
        }
    }
}

static attnd_tensor at(void *data, attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor tensor = attnd_tensor_dense(dtype, rank, shape);

    tensor.data = data;
    return tensor;
}

/* No argument of the launch depends on the pages or on the length, as in a graph. */
static attnd_status launch(uint32_t layer, void *k_data, attnd_error *error)
{
    const int64_t row[] = {1, 1, 1, DIM}, page[] = {1, PAGE, 1, DIM};
    const attnd_tensor zeros = at(on_card->zeros, ATTND_BF16, 4, row),
                       value = at(on_card->value, ATTND_BF16, 4, row);
    const attnd_tensor out = at(on_card->out, ATTND_FP32, 4, row), k = at(k_data, ATTND_BF16, 4, page);
    const attnd_tensor length = at(&on_card->length, ATTND_INT32, 1, (int64_t[]){1});
    attnd_tensor table = at(&on_card->table[0][layer], ATTND_INT64, 2, (int64_t[]){1, MOST_PAGES});
    attnd_tensor v = at(NULL, ATTND_BF16, 4, page);
    const attnd_op op = {sizeof op,       .q = &zeros,          .k = &k,
                         .v = &v,         .out = &out,          .k_new = &zeros,
                         .v_new = &value, .k_lengths = &length, .block_table = &table};

    table.strides[1] = LAYERS;
    v.offset = PAGE_BYTES / 2;
    return attnd_direct_launch(direct, &op, NULL, on_card->workspace, sizeof inputs.workspace, error);
}

static void decode(int32_t token)
{
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        inputs.length = token;
        toy_values(&toy, layer, token, token + 1, inputs.value);
        ASSERT_DRIVER(card.driver.copy_in((uintptr_t)on_card, &inputs, sizeof inputs, NULL));
        ASSERT_OK(launch(layer, NULL, &error));
        ASSERT_DRIVER(card.driver.copy_out(inputs.out, (uintptr_t)on_card->out, sizeof inputs.out, NULL));
        ASSERT_DRIVER(card.driver.stream_synchronize(NULL));
        toy_check_mean(&toy, layer, 0, token + 1, inputs.out);
    }
}

START_TEST(a_step_reads_and_appends_to_pages_in_several_slabs)
{
    attnd_sequence *sequence;
    int64_t hit;

    start();
    toy_cache(&toy, 2 * PAGE);

    /* This takes the rest of the first slab. */
    ASSERT_OK(attnd_sequence_reserve(toy_match(&toy, 0, NULL), 2 * MIB / BLOCK_BYTES * PAGE, NULL, &error));
    sequence = toy_match(&toy, 4 * PAGE, &hit);
    ck_assert_int_eq(hit, 2 * PAGE);
    toy_append(&toy, sequence, hit, 3 * PAGE - 1);
    for (int32_t token = 3 * PAGE - 1; token <= 3 * PAGE; token++) {
        reserve(sequence, token + 1);
        decode(token);
    }
    ck_assert_int_gt(mapping_count, 1);
    ASSERT_OK(attnd_sequence_seal(sequence, 3 * PAGE + 1, toy.tokens, 3 * PAGE + 1, &error));
    ASSERT_OK(toy_attend(&toy, sequence, 0, 3 * PAGE + 1, &error));
    ck_assert_int_eq(toy_cached(&toy, 4 * PAGE), 3 * PAGE);
    ASSERT_FAILS(launch(0, on_card, &error), ATTND_INVALID, "k: with an int64 block_table");
    stop();
}
END_TEST

START_TEST(a_mapping_that_shows_other_bytes_is_refused)
{
    void *address;

    start();
    reserve(toy_match(&toy, 0, NULL), 1);

    attnd_slab other = *mappings[0].slab;
    other.id++;
    ASSERT_FAILS(attnd_direct_map(direct, &other, &address, &error), ATTND_SYSTEM, "copy its pages instead");
    ck_assert_ptr_null(address);
    other.data = &other;
    ASSERT_FAILS(attnd_direct_map(direct, &other, &address, &error), ATTND_INVALID, "not one of a GPU's");
    stop();
}
END_TEST

int main(void)
{
    attnd_client *client;

    if (attnd_connect(NULL, &client, NULL) != ATTND_OK)
        return EXIT_FAILURE;

    const bool exports = attnd_has_feature(client, "slabs");
    attnd_disconnect(client);
    if (!exports)
        return EXIT_SKIPPED;
    return harness_run("prefix direct",
                       (const TTest *const[]){a_step_reads_and_appends_to_pages_in_several_slabs,
                                              a_mapping_that_shows_other_bytes_is_refused, NULL});
}
