/* The prefix cache on a GPU that runs out of memory or cannot export it, by the stand-in's settings. */
#include "base/macros.h"
#include "tests/prefix/toy.h"
#include "tests/support/sample.h"

static struct daemon server;
static struct toy toy;

static void start(void)
{
    daemon_start(&server, ARGUMENTS("--device", "hip", "--device", "cpu", "--hip-library",
                                    getenv("ATTND_STANDIN"), "--cache-device-bytes=1G"));
    toy_init(&toy, daemon_connect(&server), 1);
}

static void stop(void)
{
    attnd_disconnect(toy.client);
    daemon_stop(&server);
}

static void fill_card(void)
{
    for (int variant = 0; variant < 11; variant++) {
        toy_branch(&toy, 0, variant);
        toy_cache(&toy, MOST_TOKENS);
    }
}

/* The daemon's own memory is in no quota, so the driver is the first to refuse, as it is beside other
 * programs. */
START_TEST(a_full_card_evicts_for_pages_buffers_and_scratch_memory)
{
    setenv("STANDIN_MEMORY_MIB", "32", true);
    start();
    fill_card();
    ck_assert_int_gt(status_number(toy.client, "prefixes.0.host_tokens"), 0);

    attnd_tensor src = sample_tensor(toy.client, ATTND_INT32, 1, (int64_t[]){MIB / 2});
    attnd_tensor dst = sample_tensor(toy.client, ATTND_INT32, 1, (int64_t[]){MIB / 2});
    const attnd_op staged = {sizeof staged, ATTND_COPY, .src = &src, .dst = &dst};
    ASSERT_OK(attnd_run(toy.client, &staged, NULL, &error));

    attnd_buffer *buffer;
    fill_card();
    ASSERT_OK(attnd_buffer_new_device(toy.client, NULL, 8 * MIB, &buffer, &error));
    toy_branch(&toy, 0, 0);
    ck_assert_int_eq(toy_cached(&toy, MOST_TOKENS), MOST_TOKENS);
    stop();
}
END_TEST

START_TEST(a_slab_that_fails_to_export_is_copied)
{
    attnd_page pages[LAYERS];
    attnd_slab *slab;

    setenv("STANDIN_FAIL_NAME", "hipMemExportToShareableHandle", true);
    setenv("STANDIN_FAIL_ERROR", "1", true);
    start();
    toy_cache(&toy, PAGE);

    attnd_sequence *sequence = toy_match(&toy, PAGE, NULL);
    ASSERT_OK(attnd_sequence_reserve(sequence, PAGE, pages, &error));
    toy_check(&toy, sequence, 0, PAGE);
    ASSERT_FAILS(attnd_slab_open(sequence, pages[0].slab, &slab, &error), ATTND_UNSUPPORTED,
                 "could not export");
    stop();
}
END_TEST

START_TEST(releases_of_rocm_that_cannot_export_are_not_asked_to)
{
    static const char *const releases[] = {"5.7", "6.1", "6.4"};
    attnd_page pages[LAYERS];
    attnd_slab *slab;

    for (size_t i = 0; i < ARRAY_SIZE(releases); i++) {
        setenv("STANDIN_ROCM", releases[i], true);
        start();
        toy_cache(&toy, PAGE);

        attnd_sequence *sequence = toy_match(&toy, PAGE, NULL);
        ASSERT_OK(attnd_sequence_reserve(sequence, PAGE, pages, &error));
        ASSERT_FAILS(attnd_slab_open(sequence, pages[0].slab, &slab, &error), ATTND_UNSUPPORTED,
                     "hip:0 exports no memory");
        toy_check(&toy, sequence, 0, PAGE);
        stop();
    }
}
END_TEST

START_TEST(each_device_has_its_own_prefixes_and_a_drop_reaches_all)
{
    struct toy on_cpu;

    start();
    toy_cache(&toy, PAGE);
    on_cpu = toy;
    ASSERT_OK(attnd_connect(&(attnd_options){sizeof(attnd_options), .device = "cpu", .socket = server.socket},
                            &on_cpu.client, &error));
    ck_assert_int_eq(toy_cached(&on_cpu, PAGE), 0);
    toy_cache(&on_cpu, PAGE);
    ck_assert_int_eq(status_count(toy.client, "prefixes"), 2);
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    ck_assert_int_eq(toy_cached(&toy, PAGE) + toy_cached(&on_cpu, PAGE), 0);
    attnd_disconnect(on_cpu.client);
    stop();
}
END_TEST

int main(void)
{
    return harness_run("prefix card", (const TTest *const[]){
                                          a_full_card_evicts_for_pages_buffers_and_scratch_memory,
                                          a_slab_that_fails_to_export_is_copied,
                                          releases_of_rocm_that_cannot_export_are_not_asked_to,
                                          each_device_has_its_own_prefixes_and_a_drop_reaches_all,
                                          NULL,
                                      });
}
