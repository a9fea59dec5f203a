/* Mapped pages on the CPU device, with clients and daemons that go away. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "base/macros.h"
#include "tests/prefix/toy.h"
#include "tests/support/harness.h"

/* What an engine keeps of one sequence. */
struct mapped {
    attnd_sequence *sequence;
    attnd_page pages[MOST_PAGES][LAYERS];
    attnd_slab *slabs[2 * MOST_PAGES];
    size_t slab_count;
};

static struct daemon server;
static struct toy toy;

static void start(const char *const arguments[])
{
    daemon_start(&server, arguments);
    toy_init(&toy, daemon_connect(&server), 1);
}

static uint64_t used_bytes(void)
{
    return status_number(toy.client, "devices.0.used_bytes");
}

static char *page_data(const struct mapped *mapped, int64_t page, uint32_t layer)
{
    const attnd_page place = mapped->pages[page][layer];

    for (size_t i = 0; i < mapped->slab_count; i++)
        if (mapped->slabs[i]->id == place.slab)
            return (char *)mapped->slabs[i]->data + place.offset;
    return NULL;
}

static void mapped_reserve(struct mapped *mapped, int64_t length)
{
    ASSERT_OK(attnd_sequence_reserve(mapped->sequence, length, mapped->pages[0], &error));
    for (int64_t page = 0; page < DIV_UP(length, PAGE); page++)
        for (uint32_t layer = 0; layer < LAYERS; layer++)
            if (!page_data(mapped, page, layer))
                ASSERT_OK(attnd_slab_open(mapped->sequence, mapped->pages[page][layer].slab,
                                          &mapped->slabs[mapped->slab_count++], &error));
}

static void mapped_write(const struct mapped *mapped, int64_t from, int64_t to)
{
    for (int64_t page = from / PAGE; page < DIV_UP(to, PAGE); page++)
        for (uint32_t layer = 0; layer < LAYERS; layer++)
            toy_fill_page(&toy, layer, page, from, to, page_data(mapped, page, layer));
}

static void mapped_check(const struct mapped *mapped, int64_t length)
{
    for (int64_t page = 0; page < DIV_UP(length, PAGE); page++)
        for (uint32_t layer = 0; layer < LAYERS; layer++)
            toy_check_page(&toy, layer, page, 0, length, page_data(mapped, page, layer));
}

/* It returns the length of the hit, and leaves the rest unsealed. */
static int64_t mapped_compute(struct mapped *mapped, int64_t length)
{
    int64_t hit;

    *mapped = (struct mapped){.sequence = toy_match(&toy, length, &hit)};
    mapped_reserve(mapped, length);
    mapped_write(mapped, hit, length);
    return hit;
}

static void mapped_seal(struct mapped *mapped, int64_t length)
{
    ASSERT_OK(attnd_sequence_seal(mapped->sequence, length, toy.tokens, length, &error));
}

static void mapped_close_slabs(struct mapped *mapped)
{
    while (mapped->slab_count > 0)
        attnd_slab_close(mapped->slabs[--mapped->slab_count]);
}

/* Takes every page that is free or can be evicted, and writes other values to it. */
static void overwrite_free_pages(void)
{
    static struct toy intruder;
    attnd_buffer *zeros;

    toy_init(&intruder, toy.client, 99);
    ASSERT_OK(attnd_buffer_new(toy.client, BLOCK_BYTES, &zeros, &error));

    attnd_sequence *sequence = toy_match(&intruder, 0, NULL);
    for (int64_t page = 0; attnd_sequence_reserve(sequence, (page + 1) * PAGE, NULL, NULL) == ATTND_OK;
         page++)
        ASSERT_OK(attnd_sequence_write(sequence, page, 1, zeros, 0, &error));
    attnd_sequence_free(sequence);
    attnd_buffer_free(zeros);
}

static void stop(void)
{
    attnd_disconnect(toy.client);
    daemon_stop(&server);
}

START_TEST(processes_see_one_copy_and_slabs_are_given_back)
{
    static struct mapped mapped;

    start(NULL);

    const pid_t writer = process_fork((uid_t)-1);
    if (writer == 0) {
        toy.client = daemon_connect(&server);
        mapped_compute(&mapped, 20 * PAGE + 5);
        mapped_seal(&mapped, 20 * PAGE + 5);
        _exit(EXIT_SUCCESS);
    }
    process_join(writer);

    const unsigned own_fds = process_count_fds(getpid());
    ck_assert_int_eq(mapped_compute(&mapped, 20 * PAGE + 9), 20 * PAGE);
    mapped_check(&mapped, 20 * PAGE + 9);
    mapped_seal(&mapped, 20 * PAGE + 9);
    ASSERT_OK(toy_attend(&toy, mapped.sequence, 0, 20 * PAGE + 9, &error));
    ck_assert_int_gt(mapped.slab_count, 1);
    ck_assert_mem_eq((char *)mapped.slabs[0]->data + mapped.slabs[0]->bytes - 8, &mapped.slabs[0]->id, 8);

    attnd_sequence_free(mapped.sequence);
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    ck_assert_int_gt(used_bytes(), 20 * BLOCK_BYTES);
    mapped_close_slabs(&mapped);
    ASSERT_EVENTUALLY(used_bytes() == 0 && status_number(toy.client, "users.0.held.fds") == 0);
    ck_assert_int_le(process_count_fds(getpid()), own_fds + 1); /* the library's spare buffer */
    stop();
}
END_TEST

START_TEST(a_replaced_page_lasts_until_the_client_has_the_next_table)
{
    static struct mapped first, second, old;

    start(ARGUMENTS("--user-device-bytes=2M"));
    mapped_compute(&first, 8 * PAGE);
    mapped_compute(&second, 8 * PAGE);
    mapped_seal(&first, 8 * PAGE);
    mapped_seal(&second, 8 * PAGE);
    old = second;
    mapped_reserve(&second, 8 * PAGE);
    ck_assert_mem_eq(first.pages, second.pages, sizeof first.pages);
    overwrite_free_pages();
    mapped_check(&old, 8 * PAGE);

    const uint64_t before = used_bytes();
    mapped_close_slabs(&second);
    mapped_reserve(&second, 8 * PAGE);
    mapped_check(&second, 8 * PAGE);
    ck_assert_int_lt(used_bytes(), before);
    stop();
}
END_TEST

/* The child's connection ends, as it would if the daemon dropped it, but the child keeps using its pages. */
static void use_pages_after_disconnecting(void)
{
    static struct mapped mapped;
    static attnd_slab copies[ARRAY_SIZE(mapped.slabs)];

    toy.client = daemon_connect(&server);
    mapped_compute(&mapped, 6 * PAGE);
    for (size_t i = 0; i < mapped.slab_count; i++) {
        copies[i] = *mapped.slabs[i];
        mapped.slabs[i]->data = NULL; /* which keeps the library from unmapping it */
        mapped.slabs[i] = &copies[i];
    }
    attnd_disconnect(toy.client);
    raise(SIGSTOP);
    mapped_check(&mapped, 6 * PAGE);
    _exit(EXIT_SUCCESS);
}

static pid_t start_disconnected_user_of_pages(void)
{
    toy_cache(&toy, 3 * PAGE);

    const pid_t child = process_fork((uid_t)-1);
    if (child == 0)
        use_pages_after_disconnecting();
    ck_assert_int_eq(waitpid(child, NULL, WUNTRACED), child);
    ASSERT_EVENTUALLY(status_count(toy.client, "clients") == 1);
    return child;
}

START_TEST(a_disconnected_client_keeps_its_pages_until_its_process_ends)
{
    start(ARGUMENTS("--user-device-bytes=1M"));

    const pid_t child = start_disconnected_user_of_pages();
    ASSERT_OK(attnd_cache_drop(toy.client, NULL, &error));
    overwrite_free_pages();
    ck_assert_int_ge(used_bytes(), 6 * BLOCK_BYTES);
    kill(child, SIGCONT);
    process_join(child);
    ASSERT_EVENTUALLY(used_bytes() == 0);
    stop();
}
END_TEST

START_TEST(a_disconnected_client_does_not_keep_the_daemon_from_stopping)
{
    start(NULL);

    const pid_t child = start_disconnected_user_of_pages();
    stop();
    kill(child, SIGCONT);
    process_join(child);
}
END_TEST

START_TEST(a_client_finishes_on_its_pages_when_the_daemon_dies)
{
    static struct mapped mapped, later;

    start(NULL);
    toy_cache(&toy, 2 * PAGE);
    mapped_compute(&mapped, 3 * PAGE);
    mapped_reserve(&mapped, 5 * PAGE);
    daemon_kill(&server);
    mapped_write(&mapped, 3 * PAGE, 5 * PAGE);
    ASSERT_FAILS(attnd_sequence_seal(mapped.sequence, PAGE, NULL, 0, &error), ATTND_NO_DAEMON, "");

    daemon_restart(&server, NULL);
    ASSERT_FAILS(attnd_sequence_reserve(mapped.sequence, PAGE, NULL, &error), ATTND_LOST, "sequence: ");
    ck_assert_int_eq(mapped_compute(&later, 5 * PAGE), 0);
    ck_assert(later.pages[0][0].slab != mapped.pages[0][0].slab);
    mapped_check(&mapped, 5 * PAGE);
    mapped_close_slabs(&mapped);
    stop();
}
END_TEST

START_TEST(with_no_export_pages_are_copied)
{
    static const char *const settings[][2] = {{"--export=no", "--export=no"}, {"--user-fds=1", "--user-fds"}};
    attnd_page pages[LAYERS];
    attnd_slab *slab;

    for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
        start(ARGUMENTS(settings[i][0]));
        toy_cache(&toy, PAGE);

        attnd_sequence *sequence = toy_match(&toy, PAGE, NULL);
        ASSERT_OK(attnd_sequence_reserve(sequence, PAGE, pages, &error));
        ASSERT_FAILS(attnd_slab_open(sequence, pages[0].slab, &slab, &error), ATTND_UNSUPPORTED,
                     settings[i][1]);
        toy_check(&toy, sequence, 0, PAGE);
        stop();
    }
}
END_TEST

/* With Llama 3.2 1B's shape. Pages that nothing touches cost no memory. */
START_TEST(four_that_compute_a_long_prompt_at_once_leave_one_copy)
{
    enum {
        TOKENS = 32768,
        CLIENTS = 4
    };
    static const int64_t tokens[TOKENS];
    static attnd_page pages[TOKENS / PAGE + 2][16];
    const attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 16, 8, 64, 64};
    attnd_sequence *sequences[CLIENTS];
    int64_t hit;

    start(NULL);
    for (int i = 0; i < CLIENTS; i++) {
        ASSERT_OK(attnd_sequence_match(toy.client, NULL, &shape, &toy.model, tokens, TOKENS, &sequences[i],
                                       &hit, &error));
        ASSERT_OK(attnd_sequence_reserve(sequences[i], TOKENS + 2 * PAGE, pages[0], &error));
    }
    ck_assert_int_gt(used_bytes(), CLIENTS * GIB);
    for (int i = 0; i < CLIENTS; i++) {
        ASSERT_OK(attnd_sequence_seal(sequences[i], TOKENS, tokens, TOKENS, &error));
        for (int again = 0; again < 2; again++)
            ASSERT_OK(attnd_sequence_reserve(sequences[i], TOKENS + 2 * PAGE, pages[0], &error));
    }
    ck_assert_int_le(used_bytes(), GIB + GIB / 10);
    stop();
}
END_TEST

int main(void)
{
    return harness_run("prefix mapping", (const TTest *const[]){
                                             processes_see_one_copy_and_slabs_are_given_back,
                                             a_replaced_page_lasts_until_the_client_has_the_next_table,
                                             a_disconnected_client_keeps_its_pages_until_its_process_ends,
                                             a_disconnected_client_does_not_keep_the_daemon_from_stopping,
                                             a_client_finishes_on_its_pages_when_the_daemon_dies,
                                             with_no_export_pages_are_copied,
                                             four_that_compute_a_long_prompt_at_once_leave_one_copy,
                                             NULL,
                                         });
}
