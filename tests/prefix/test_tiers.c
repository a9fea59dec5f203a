/* The prefix cache's limits, eviction and users, each on a daemon of its own on the CPU. */
#include <string.h>

#include "base/macros.h"
#include "tests/prefix/toy.h"
#include "tests/support/harness.h"

#define STRANGER 61234

static struct daemon server;
static struct toy toy;

static void start(const char *const arguments[])
{
    daemon_start(&server, arguments);
    toy_init(&toy, daemon_connect(&server), 1);
}

static uint64_t number(const char *path)
{
    return status_number(toy.client, path);
}

static void await_tokens(uint64_t on_device, uint64_t on_host)
{
    ASSERT_EVENTUALLY(number("prefixes.0.device_tokens") == on_device &&
                      number("prefixes.0.host_tokens") == on_host);
}

static void stop_with_nothing_left(void)
{
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    ASSERT_EVENTUALLY(number("devices.0.used_bytes") == 0);
    ck_assert_int_eq(status_count(toy.client, "prefixes"), 0);
    attnd_disconnect(toy.client);
    daemon_stop(&server);
}

START_TEST(the_ends_of_the_oldest_prefixes_go_first)
{
    start(ARGUMENTS("--cache-device-bytes=128K", "--cache-host-bytes=96K"));
    toy_cache(&toy, 6 * PAGE);
    await_tokens(4 * PAGE, 2 * PAGE);
    ck_assert_int_eq(toy_cached(&toy, 4 * PAGE), 4 * PAGE);
    ck_assert_int_eq(number("prefixes.0.hit_host_tokens"), 0);

    toy_branch(&toy, PAGE, 1);
    toy_cache(&toy, 4 * PAGE);
    await_tokens(4 * PAGE, 3 * PAGE);
    ck_assert_int_eq(toy_cached(&toy, 4 * PAGE), 4 * PAGE);
    toy_branch(&toy, PAGE, 0);
    ck_assert_int_eq(toy_cached(&toy, 6 * PAGE), 4 * PAGE);

    ck_assert_int_eq(number("prefixes.0.lookups"), 5);
    ck_assert_int_eq(number("prefixes.0.hits"), 4);
    ck_assert_int_eq(number("prefixes.0.asked_tokens"), 24 * PAGE);
    ck_assert_int_eq(number("prefixes.0.hit_device_tokens"), 10 * PAGE);
    ck_assert_int_eq(number("prefixes.0.hit_host_tokens"), 3 * PAGE);
    ck_assert_int_eq(number("prefixes.0.block_bytes"), BLOCK_BYTES);
    stop_with_nothing_left();
}
END_TEST

START_TEST(what_lies_behind_a_window_goes_first)
{
    start(ARGUMENTS("--cache-device-bytes=64K", "--cache-host-bytes=0"));
    toy.model.window = 2 * PAGE;
    toy_cache(&toy, 6 * PAGE);
    await_tokens(2 * PAGE, 0);
    ck_assert_int_eq(toy_cached(&toy, 7 * PAGE), 6 * PAGE);
    ck_assert_int_eq(toy_cached(&toy, 5 * PAGE), 0);
    toy.model.window = 0;
    ck_assert_int_eq(toy_cached(&toy, 6 * PAGE), 0);
    stop_with_nothing_left();
}
END_TEST

START_TEST(an_idle_prefix_leaves_the_device_and_a_used_one_stays)
{
    start(ARGUMENTS("--cache-idle-seconds=1"));

    attnd_sequence *sequence = toy_match(&toy, 0, NULL);
    toy_write(&toy, sequence, 0, 3 * PAGE);
    ASSERT_OK(attnd_sequence_seal(sequence, 3 * PAGE, toy.tokens, 3 * PAGE, &error));
    ASSERT_OK(attnd_sequence_truncate(sequence, PAGE, &error));
    await_tokens(PAGE, 2 * PAGE);
    ck_assert_int_eq(number("prefixes.0.used_tokens"), PAGE);
    attnd_sequence_free(sequence);

    /* With no request to wake the worker. */
    await_tokens(0, 3 * PAGE);
    ck_assert_int_eq(number("devices.0.used_bytes"), 0);
    ck_assert_int_eq(toy_cached(&toy, 3 * PAGE), 3 * PAGE);
    stop_with_nothing_left();
}
END_TEST

START_TEST(a_full_pool_evicts_before_it_refuses)
{
    attnd_buffer *buffer;

    start(ARGUMENTS("--user-device-bytes=1M"));
    for (int variant = 0; variant < 4; variant++) {
        toy_branch(&toy, 0, variant);
        toy_cache(&toy, 20 * PAGE);
    }
    for (int variant = 0; variant < 4; variant++) {
        toy_branch(&toy, 0, variant);
        ck_assert_int_eq(toy_cached(&toy, 20 * PAGE), 20 * PAGE);
    }

    /* What could never fit evicts nothing. */
    const uint64_t on_device = number("prefixes.0.device_tokens");
    attnd_sequence *sequence = toy_match(&toy, 0, NULL);
    ASSERT_FAILS(attnd_sequence_reserve(sequence, 33 * PAGE, NULL, &error), ATTND_QUOTA,
                 "--user-device-bytes");
    ck_assert_int_eq(number("prefixes.0.device_tokens"), on_device);
    attnd_sequence_free(sequence);

    ASSERT_OK(attnd_sequence_new(toy.client, NULL, &toy_shape, &sequence, &error));
    toy_append(&toy, sequence, 0, 20 * PAGE);
    ASSERT_OK(toy_attend(&toy, sequence, 0, 20 * PAGE, &error));
    attnd_sequence_free(sequence);

    /* With little room, a hit is shorter, and the rest is not lost. */
    ASSERT_OK(attnd_buffer_new_device(toy.client, NULL, 900 * KIB, &buffer, &error));
    ck_assert_int_eq(toy_cached(&toy, 20 * PAGE), 3 * PAGE);
    attnd_buffer_free(buffer);
    ck_assert_int_eq(toy_cached(&toy, 20 * PAGE), 20 * PAGE);
    stop_with_nothing_left();
}
END_TEST

START_TEST(the_host_tier_leaves_half_of_the_quota_to_buffers)
{
    start(ARGUMENTS("--user-host-bytes=4M", "--cache-device-bytes=0"));
    for (int variant = 0; variant < 20; variant++) {
        toy_branch(&toy, 0, variant);
        toy_cache(&toy, 8 * PAGE);
    }
    ASSERT_EVENTUALLY(number("prefixes.0.device_tokens") == 0);
    ck_assert_int_le(number("prefixes.0.host_tokens") / PAGE * BLOCK_BYTES, 2 * MIB);
    ck_assert_int_eq(toy_cached(&toy, 8 * PAGE), 8 * PAGE);
    stop_with_nothing_left();
}
END_TEST

START_TEST(a_user_remembers_only_so_many_models)
{
    start(NULL);
    toy_cache(&toy, PAGE);

    attnd_sequence *held = toy_match(&toy, PAGE, NULL);
    for (unsigned i = 1; i <= 300; i++) {
        memcpy(toy.model.digest, &i, sizeof i);
        attnd_sequence_free(toy_match(&toy, PAGE, NULL));
    }
    ck_assert_int_eq(status_count(toy.client, "prefixes"), 256);
    toy_init(&toy, toy.client, 1);
    ck_assert_int_eq(toy_cached(&toy, PAGE), PAGE);
    attnd_sequence_free(held);
    stop_with_nothing_left();
}
END_TEST

static void be_a_stranger(uint64_t slab_id)
{
    attnd_page pages[LAYERS];
    attnd_slab *slab;

    toy.client = daemon_connect(&server);
    ck_assert_int_eq(status_count(toy.client, "prefixes"), 0);
    ck_assert_int_eq(toy_cached(&toy, 20 * PAGE), 0);

    attnd_sequence *sequence = toy_match(&toy, 0, NULL);
    ASSERT_OK(attnd_sequence_reserve(sequence, 1, pages, &error));
    ck_assert(pages[0].slab != slab_id);
    ASSERT_FAILS(attnd_slab_open(sequence, slab_id, &slab, &error), ATTND_NOT_FOUND, "this user has no");

    /* The device is full of the first user's idle prefix, which makes room. */
    toy_write(&toy, sequence, 0, 20 * PAGE);
    attnd_sequence_free(sequence);
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    _exit(EXIT_SUCCESS);
}

START_TEST(another_user_can_neither_hit_map_see_nor_drop_a_prefix)
{
    attnd_page pages[LAYERS];

    start(ARGUMENTS("--socket-mode=666", "--total-device-bytes=1M"));
    toy_cache(&toy, 20 * PAGE);

    attnd_sequence *sequence = toy_match(&toy, PAGE, NULL);
    ASSERT_OK(attnd_sequence_reserve(sequence, PAGE, pages, &error));

    const pid_t stranger = process_fork(STRANGER);
    if (stranger == 0)
        be_a_stranger(pages[0].slab);
    process_join(stranger);
    ck_assert_int_gt(number("prefixes.0.host_tokens"), 0);
    ck_assert_int_eq(toy_cached(&toy, 20 * PAGE), 20 * PAGE);
    attnd_sequence_free(sequence);
    stop_with_nothing_left();
}
END_TEST

/* Becoming another user takes root. */
int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "users") == 0)
        return geteuid() != 0
                   ? 77
                   : harness_run("prefix users",
                                 (const TTest *const[]){
                                     another_user_can_neither_hit_map_see_nor_drop_a_prefix, NULL});
    return harness_run("prefix tiers", (const TTest *const[]){
                                           the_ends_of_the_oldest_prefixes_go_first,
                                           what_lies_behind_a_window_goes_first,
                                           an_idle_prefix_leaves_the_device_and_a_used_one_stays,
                                           a_full_pool_evicts_before_it_refuses,
                                           the_host_tier_leaves_half_of_the_quota_to_buffers,
                                           a_user_remembers_only_so_many_models,
                                           NULL,
                                       });
}
