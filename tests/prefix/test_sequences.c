/* Prefixes by the copying way and by ops, on the daemon that $ATTND_SOCKET names. It runs on every device and
 * on Windows, and also where idle prefixes go straight to host memory. */
#include <string.h>

#include "base/macros.h"
#include "os/system.h"
#include "tests/prefix/toy.h"

static struct toy toy, other;

static void start(void)
{
    attnd_client *client;

    ASSERT_OK(attnd_connect(NULL, &client, &error));
    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    toy_init(&toy, client, 1);
    toy_init(&other, client, 1);
}

static void seal(const struct toy *of, attnd_sequence *sequence, int64_t length)
{
    ASSERT_OK(attnd_sequence_seal(sequence, length, of->tokens, length, &error));
}

START_TEST(a_prefix_outlives_its_client_and_is_found_by_whole_pages)
{
    start();
    ck_assert(attnd_has_feature(toy.client, "prefixes"));
    ck_assert_int_eq(toy_cached(&toy, 200), 0);
    toy_cache(&toy, 200);
    attnd_disconnect(toy.client);

    ASSERT_OK(attnd_connect(NULL, &toy.client, &error));
    ck_assert_int_eq(toy_cached(&toy, 1000), 192);
    ck_assert_int_eq(toy_cached(&toy, 192), 192);
    ck_assert_int_eq(toy_cached(&toy, 191), 128);
    ck_assert_int_eq(toy_cached(&toy, 0), 0);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(any_difference_is_a_miss)
{
    static const attnd_sequence_shape shapes[] = {
        {sizeof *shapes, ATTND_FP16, LAYERS, 1, DIM, DIM},
        {sizeof *shapes, ATTND_BF16, LAYERS + 1, 1, DIM, DIM},
        {sizeof *shapes, ATTND_BF16, LAYERS, 2, DIM / 2, DIM / 2},
        {sizeof *shapes, ATTND_BF16, LAYERS, 1, DIM - 1, DIM},
        {sizeof *shapes, ATTND_BF16, LAYERS, 1, DIM, DIM - 1},
    };
    attnd_sequence *sequence;
    int64_t length;

    start();
    toy_cache(&toy, 256);
    for (int64_t at = 0; at < 256; at += 51) {
        other.tokens[at] ^= 1LL << 62;
        ck_assert_int_eq(toy_cached(&other, 256), at / PAGE * PAGE);
        other.tokens[at] ^= 1LL << 62;
    }
    for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
        ASSERT_OK(attnd_sequence_match(toy.client, NULL, &shapes[i], &toy.model, toy.tokens, 256, &sequence,
                                       &length, &error));
        ck_assert_int_eq(length, 0);
    }
    toy_init(&other, toy.client, 2);
    ck_assert_int_eq(toy_cached(&other, 256), 0);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(ops_and_the_client_write_the_same_pages)
{
    int64_t length;

    start();

    attnd_sequence *first = toy_match(&toy, 0, NULL);
    toy_append(&toy, first, 0, 70);
    toy_write(&toy, first, 70, 140);
    ASSERT_OK(toy_attend(&toy, first, 0, 70, &error)); /* which leaves the reservation alone */
    seal(&toy, first, 140);
    ASSERT_OK(toy_attend(&toy, first, 0, 140, &error));

    attnd_sequence *second = toy_match(&toy, 140, &length);
    ck_assert_int_eq(length, 128);
    toy_append(&toy, second, 128, 200);
    ASSERT_OK(toy_attend(&toy, second, 0, 200, &error));
    seal(&toy, second, 200);
    ck_assert_int_eq(toy_cached(&toy, 200), 192);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(two_that_compute_one_prefix_end_with_one_copy)
{
    attnd_page pages[2][3][LAYERS];
    attnd_sequence *sequences[2];

    start();
    for (int i = 0; i < 2; i++) {
        sequences[i] = toy_match(&toy, 150, NULL);
        toy_write(&toy, sequences[i], 0, 150);
    }
    for (int i = 0; i < 2; i++) {
        seal(&toy, sequences[i], 150);
        ASSERT_OK(attnd_sequence_reserve(sequences[i], 150, pages[i][0], &error));
        toy_check(&toy, sequences[i], 0, 150);
    }
    ck_assert_mem_eq(pages[0], pages[1], 2 * sizeof pages[0][0]);
    ck_assert_mem_ne(pages[0][2], pages[1][2], sizeof pages[0][2]);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(a_cached_page_is_copied_before_it_is_written_again)
{
    attnd_sequence *fork;

    start();
    toy_cache(&toy, 192);

    attnd_sequence *sequence = toy_match(&toy, 192, NULL);
    ASSERT_OK(attnd_sequence_truncate(sequence, 100, &error));
    ASSERT_OK(attnd_sequence_fork(sequence, &fork, &error));
    toy_branch(&other, 100, 1);
    toy_write(&other, sequence, 100, 130);
    seal(&other, sequence, 130);
    toy_branch(&other, 100, 2);
    toy_append(&other, fork, 100, 130);
    seal(&other, fork, 130);

    ck_assert_int_eq(toy_cached(&other, 192), 128);
    toy_branch(&other, 100, 1);
    ck_assert_int_eq(toy_cached(&other, 192), 128);
    ck_assert_int_eq(toy_cached(&toy, 192), 192);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(a_window_keeps_only_its_pages)
{
    attnd_page pages[8][LAYERS];
    attnd_sequence *fork;
    attnd_buffer *buffer;

    start();
    toy.model.window = 100;

    attnd_sequence *sequence = toy_match(&toy, 0, NULL);
    toy_write(&toy, sequence, 0, 400);
    seal(&toy, sequence, 400);
    ASSERT_OK(attnd_sequence_fork(sequence, &fork, &error));
    ASSERT_OK(attnd_sequence_reserve(fork, 401, pages[0], &error));
    for (int page = 0; page < 7; page++)
        ck_assert_int_eq(pages[page][1].slab != 0, page >= 4);

    ASSERT_OK(toy_attend(&toy, fork, 256, 400, &error));
    ASSERT_FAILS(toy_attend(&toy, fork, 255, 400, &error), ATTND_INVALID, "window_left: ");
    ASSERT_FAILS(toy_attend(&toy, fork, 0, 400, &error), ATTND_INVALID, "tokens from 256 on");
    ASSERT_OK(attnd_buffer_new(toy.client, BLOCK_BYTES, &buffer, &error));
    ASSERT_FAILS(attnd_sequence_read(fork, 3, 1, buffer, 0, &error), ATTND_INVALID, "[4, 7)");
    ASSERT_FAILS(attnd_sequence_truncate(fork, 256, &error), ATTND_INVALID, "tokens from 256 on");
    ASSERT_OK(attnd_sequence_truncate(fork, 257, &error));
    ASSERT_OK(attnd_sequence_truncate(fork, 0, &error));
    toy_append(&toy, fork, 0, 10);
    ASSERT_OK(toy_attend(&toy, fork, 0, 10, &error));

    /* What lay behind the window is still there for a prompt that branches off earlier. */
    ck_assert_int_eq(toy_cached(&toy, 400), 384);
    ck_assert_int_eq(toy_cached(&toy, 200), 192);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(a_drop_forgets_one_model_or_all_and_spares_sequences)
{
    start();
    toy_init(&other, toy.client, 2);
    toy_cache(&toy, 128);
    toy_cache(&other, 128);

    attnd_sequence *held = toy_match(&toy, 128, NULL);
    ASSERT_OK(attnd_cache_drop(toy.client, toy.model.digest, &error));
    ck_assert_int_eq(toy_cached(&toy, 128), 0);
    ck_assert_int_eq(toy_cached(&other, 128), 128);
    toy_cache(&toy, 64);
    toy_check(&toy, held, 0, 128);
    attnd_sequence_free(held);
    ck_assert_int_eq(toy_cached(&toy, 128), 64);
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    ck_assert_int_eq(toy_cached(&toy, 128) + toy_cached(&other, 128), 0);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(mistakes_are_refused_and_change_nothing)
{
    attnd_sequence *plain, *fork;
    attnd_buffer *buffer;
    int64_t length;

    start();
    toy_cache(&toy, 64);
    ASSERT_OK(attnd_buffer_new(toy.client, 2 * BLOCK_BYTES, &buffer, &error));
    ASSERT_OK(attnd_sequence_new(toy.client, NULL, &toy_shape, &plain, &error));
    ASSERT_FAILS(attnd_sequence_reserve(plain, 1, NULL, &error), ATTND_INVALID, "from sequence_match");
    ASSERT_FAILS(
        attnd_sequence_match(toy.client, NULL, &toy_shape, &toy.model, NULL, 1, &fork, &length, &error),
        ATTND_INVALID, "tokens: is NULL");
    other.model.window = -1;
    ASSERT_FAILS(
        attnd_sequence_match(toy.client, NULL, &toy_shape, &other.model, NULL, 0, &fork, &length, &error),
        ATTND_INVALID, "window: is -1");

    attnd_sequence *sequence = toy_match(&toy, 64, NULL);
    ASSERT_FAILS(attnd_sequence_reserve(sequence, -1, NULL, &error), ATTND_INVALID, "length: is -1");
    ASSERT_FAILS(attnd_sequence_seal(sequence, 65, NULL, 0, &error), ATTND_INVALID, "0 are reserved");
    ASSERT_FAILS(attnd_sequence_write(sequence, 1, 1, buffer, 0, &error), ATTND_INVALID, "reserved and not");
    toy_write(&toy, sequence, 64, 140);
    ASSERT_FAILS(attnd_sequence_write(sequence, 0, 1, buffer, 0, &error), ATTND_INVALID, "[1, 3)");
    ASSERT_FAILS(attnd_sequence_read(sequence, 2, 2, buffer, 0, &error), ATTND_INVALID, "[0, 3)");
    ASSERT_FAILS(attnd_sequence_read(sequence, 0, 2, buffer, 1, &error), ATTND_INVALID, "buffer: has");
    ASSERT_FAILS(attnd_sequence_read(sequence, 0, 1, buffer, UINT64_MAX, &error), ATTND_INVALID,
                 "buffer: has");
    ASSERT_FAILS(attnd_sequence_seal(sequence, 100, toy.tokens, 128, &error), ATTND_INVALID, "count: is 128");
    toy_branch(&other, 5, 1);
    ASSERT_FAILS(attnd_sequence_seal(sequence, 140, other.tokens, 140, &error), ATTND_INVALID,
                 "tokens: the first 64");
    seal(&toy, sequence, 140);

    ASSERT_OK(attnd_sequence_reserve(sequence, 150, NULL, &error));
    ASSERT_OK(attnd_sequence_fork(sequence, &fork, &error));
    ASSERT_FAILS(attnd_sequence_write(sequence, 2, 1, buffer, 0, &error), ATTND_INVALID,
                 "a fork shares page 2");
    toy_append(&toy, sequence, 140, 141);
    ASSERT_FAILS(attnd_sequence_seal(sequence, 150, NULL, 0, &error), ATTND_INVALID, "ends a reservation");
    toy_check(&toy, sequence, 0, 141);
    ck_assert_int_eq(toy_cached(&toy, 200), 128);
    attnd_disconnect(toy.client);
}
END_TEST

START_TEST(the_layout_is_told_and_slabs_open_or_are_refused_by_name)
{
    const attnd_sequence_shape shape = {sizeof shape, ATTND_INT8, 1, 2, 20, 12};
    attnd_page_layout layout = {.size = sizeof layout};
    attnd_sequence *sequence;
    attnd_slab *slab;
    attnd_page page;
    int64_t length;

    start();
    ASSERT_OK(
        attnd_sequence_match(toy.client, NULL, &shape, &toy.model, NULL, 0, &sequence, &length, &error));
    attnd_sequence_get_layout(sequence, &layout);
    ck_assert(layout.k_row == 24 && layout.v_row == 16 && layout.v_offset == 3072);
    ck_assert(layout.k_scale_offset == 5120 && layout.v_scale_offset == 5632 && layout.bytes == 6144);

    ASSERT_OK(attnd_sequence_reserve(sequence, 1, &page, &error));
    if (attnd_has_feature(toy.client, "slabs")) {
        ck_assert(OS_SHARES_BY_DESCRIPTOR);
        ASSERT_FAILS(attnd_slab_open(sequence, page.slab + 1, &slab, &error), ATTND_NOT_FOUND, "slab: ");
        ASSERT_OK(attnd_slab_open(sequence, page.slab, &slab, &error));
        ck_assert(slab->id == page.slab && slab->fd >= 0 && slab->bytes > page.offset + layout.bytes);
        attnd_slab_close(slab);
    } else {
        ASSERT_FAILS(attnd_slab_open(sequence, page.slab, &slab, &error), ATTND_UNSUPPORTED, "as on Windows");
    }
    attnd_disconnect(toy.client);
}
END_TEST

/* Each block is larger than a bounce area, and the whole takes several steps. */
START_TEST(large_pages_go_in_and_come_out_whole)
{
    const attnd_sequence_shape shape = {sizeof shape, ATTND_FP16, 5, 8, 512, 512};
    const size_t blocks = 3, words = blocks * shape.layers * MIB / sizeof(uint32_t);
    const int64_t tokens = (int64_t)blocks * PAGE;
    attnd_sequence *sequence;
    attnd_buffer *buffer;
    int64_t length;

    start();
    ASSERT_OK(attnd_buffer_new(toy.client, (words + 1) * sizeof(uint32_t), &buffer, &error));

    uint32_t *data = attnd_buffer_data(buffer);
    for (size_t i = 0; i < words; i++)
        data[i] = (uint32_t)i;
    ASSERT_OK(
        attnd_sequence_match(toy.client, NULL, &shape, &toy.model, NULL, 0, &sequence, &length, &error));
    ASSERT_OK(attnd_sequence_reserve(sequence, tokens, NULL, &error));
    ASSERT_OK(attnd_sequence_write(sequence, 0, (int64_t)blocks, buffer, 0, &error));
    seal(&toy, sequence, tokens);
    attnd_sequence_free(sequence);

    ASSERT_OK(attnd_sequence_match(toy.client, NULL, &shape, &toy.model, toy.tokens, tokens, &sequence,
                                   &length, &error));
    ASSERT_OK(attnd_sequence_read(sequence, 0, (int64_t)blocks, buffer, sizeof *data, &error));

    size_t right = 0;
    for (size_t i = 0; i < words; i++)
        right += data[i + 1] == i;
    ck_assert_uint_eq(right, words);
    attnd_disconnect(toy.client);
}
END_TEST

struct walker {
    struct toy toy;
    attnd_sequence *sequence;
    int64_t length;
};

static int64_t draw(int64_t bound)
{
    static uint64_t state = 1;

    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int64_t)(state >> 33) % bound;
}

static void take_step(struct walker *walker, const struct walker *neighbour)
{
    const int64_t step = 1 + draw(150), to = MIN(walker->length + step, 8 * PAGE);
    struct walker next = *neighbour;

    switch (draw(6)) {
    case 0:
        attnd_sequence_free(walker->sequence);
        walker->toy = neighbour->toy;
        walker->sequence = toy_match(&walker->toy, draw(8 * PAGE), &walker->length);
        break;
    case 1:
        ASSERT_OK(attnd_sequence_fork(neighbour->sequence, &next.sequence, &error));
        attnd_sequence_free(walker->sequence);
        *walker = next;
        break;
    case 2:
        walker->length = draw(walker->length + 1);
        ASSERT_OK(attnd_sequence_truncate(walker->sequence, walker->length, &error));
        toy_branch(&walker->toy, walker->length, draw(2));
        break;
    case 3:
        toy_append(&walker->toy, walker->sequence, walker->length, to);
        walker->length = to;
        break;
    default:
        toy_write(&walker->toy, walker->sequence, walker->length, to);
        ASSERT_OK(
            attnd_sequence_seal(walker->sequence, to, walker->toy.tokens, draw(2) ? to : draw(to), &error));
        walker->length = to;
    }
}

START_TEST(random_steps_never_give_a_wrong_page)
{
    static struct walker walkers[4];

    start();
    for (size_t i = 0; i < ARRAY_SIZE(walkers); i++)
        walkers[i] = (struct walker){toy, toy_match(&toy, 0, NULL), 0};
    for (int step = 0; step < 200; step++) {
        struct walker *walker = &walkers[draw(ARRAY_SIZE(walkers))];

        toy_check(&walker->toy, walker->sequence, 0, walker->length);
        take_step(walker, &walkers[draw(ARRAY_SIZE(walkers))]);
        if (step % 70 == 69)
            ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    }
    attnd_disconnect(toy.client);
}
END_TEST

int main(void)
{
    return harness_run("prefix sequences", (const TTest *const[]){
                                               a_prefix_outlives_its_client_and_is_found_by_whole_pages,
                                               any_difference_is_a_miss,
                                               ops_and_the_client_write_the_same_pages,
                                               two_that_compute_one_prefix_end_with_one_copy,
                                               a_cached_page_is_copied_before_it_is_written_again,
                                               a_window_keeps_only_its_pages,
                                               a_drop_forgets_one_model_or_all_and_spares_sequences,
                                               mistakes_are_refused_and_change_nothing,
                                               the_layout_is_told_and_slabs_open_or_are_refused_by_name,
                                               large_pages_go_in_and_come_out_whole,
                                               random_steps_never_give_a_wrong_page,
                                               NULL,
                                           });
}
