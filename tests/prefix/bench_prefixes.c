/* Times the prefix cache's calls on the daemon that $ATTND_SOCKET names: a match among a thousand pages and
 * among a million, and the calls that a long prompt needs. It drops the user's prefixes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/attnd.h"
#include "os/clock.h"

#define PROMPT_PAGES 100
#define PROMPT_TOKENS ((int64_t)PROMPT_PAGES * ATTND_PAGE_TOKENS)
#define MATCHES 1001

/* Llama 3.2 1B's K and V for this many tokens take 1 GiB. */
#define LONG_TOKENS 32768
#define LONG_PAGES (LONG_TOKENS / ATTND_PAGE_TOKENS)
#define LONG_LAYERS 16
#define BUFFER_PAGES 32
#define ROUNDS 5

static attnd_error error = ATTND_ERROR_INIT;
static attnd_client *client;
static const attnd_model model = {sizeof model, .name = "benchmark"};
static int64_t tokens[LONG_TOKENS];

static void check(attnd_status status)
{
    if (status != ATTND_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

#define TIME_US(call)                                      \
    ({                                                     \
        const uint64_t start_ = clock_ns();                \
        check(call);                                       \
        (double)(clock_ns() - start_) / (double)NS_PER_US; \
    })

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

/* One layer of the smallest pages, so that each page is an entry of the index. */
static double match_prompt(int64_t prompt, int64_t expected, attnd_sequence **sequence)
{
    const attnd_sequence_shape shape = {sizeof shape, ATTND_FP16, 1, 1, 1, 1};
    int64_t length;

    tokens[0] = prompt;

    const double us = TIME_US(
        attnd_sequence_match(client, NULL, &shape, &model, tokens, expected, sequence, &length, &error));
    if (length != expected) {
        fprintf(stderr, "a prompt was evicted; raise the daemon's --cache-device-bytes\n");
        exit(EXIT_FAILURE);
    }
    return us;
}

/* It adds prompts up to that many, and matches them in a scattered order. */
static double time_matches(int64_t first_new, int64_t prompts)
{
    static double us[MATCHES];
    attnd_sequence *sequence;

    for (int64_t prompt = first_new; prompt < prompts; prompt++) {
        match_prompt(prompt, 0, &sequence);
        check(attnd_sequence_reserve(sequence, PROMPT_TOKENS, NULL, &error));
        check(attnd_sequence_seal(sequence, PROMPT_TOKENS, tokens, PROMPT_TOKENS, &error));
        attnd_sequence_free(sequence);
    }
    for (int64_t i = 0; i < MATCHES; i++) {
        us[i] = match_prompt(i * 7919 % prompts, PROMPT_TOKENS, &sequence);
        attnd_sequence_free(sequence);
    }
    return median(us, MATCHES);
}

static attnd_status read_all(attnd_sequence *sequence, attnd_buffer *buffer)
{
    attnd_status status = ATTND_OK;

    for (int64_t page = 0; page < LONG_PAGES && status == ATTND_OK; page += BUFFER_PAGES)
        status = attnd_sequence_read(sequence, page, BUFFER_PAGES, buffer, 0, &error);
    return status;
}

/* The peer of a read: one thread's copy of as many bytes, from memory that no cache holds. */
static attnd_status copy_all(const char *source, attnd_buffer *buffer)
{
    for (uint64_t done = 0; done < GIB; done += attnd_buffer_size(buffer))
        memcpy(attnd_buffer_data(buffer), source + done, attnd_buffer_size(buffer));
    return ATTND_OK;
}

static void time_long_prompt(char *source)
{
    static attnd_page pages[LONG_PAGES][LONG_LAYERS];
    const attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, LONG_LAYERS, 8, 64, 64};
    double match[ROUNDS], table[ROUNDS], read[ROUNDS], copy[ROUNDS];
    attnd_sequence *sequence;
    attnd_buffer *buffer;
    int64_t length;

    memset(source, 1, GIB);
    check(attnd_buffer_new(client, GIB / LONG_PAGES * BUFFER_PAGES, &buffer, &error));
    check(
        attnd_sequence_match(client, NULL, &shape, &model, tokens, LONG_TOKENS, &sequence, &length, &error));

    const double reserve = TIME_US(attnd_sequence_reserve(sequence, LONG_TOKENS, pages[0], &error));
    const double seal = TIME_US(attnd_sequence_seal(sequence, LONG_TOKENS, tokens, LONG_TOKENS, &error));
    for (int i = 0; i < ROUNDS; i++) {
        attnd_sequence_free(sequence);
        match[i] = TIME_US(attnd_sequence_match(client, NULL, &shape, &model, tokens, LONG_TOKENS, &sequence,
                                                &length, &error));
        table[i] = TIME_US(attnd_sequence_reserve(sequence, LONG_TOKENS, pages[0], &error));
        read[i] = TIME_US(read_all(sequence, buffer));
        copy[i] = TIME_US(copy_all(source, buffer));
    }
    attnd_sequence_free(sequence);
    printf(
        "%d tokens of %d layers, 1 GiB: reserve %.0f us, seal %.0f us, match %.0f us, their table %.0f us\n",
        LONG_TOKENS, LONG_LAYERS, reserve, seal, median(match, ROUNDS), median(table, ROUNDS));
    printf("reading them: %.0f ms, beside %.0f ms for memcpy\n", median(read, ROUNDS) / 1e3,
           median(copy, ROUNDS) / 1e3);
}

int main(void)
{
    check(attnd_connect(NULL, &client, &error));
    check(attnd_cache_drop(client, NULL, &error));

    const double few = time_matches(0, 1000 / PROMPT_PAGES);
    const double many = time_matches(1000 / PROMPT_PAGES, 1000000 / PROMPT_PAGES);
    printf("a match of %d pages: %.0f us among a thousand, %.0f us among a million: %.2fx\n", PROMPT_PAGES,
           few, many, many / few);
    check(attnd_cache_drop(client, NULL, &error));

    char *source = malloc(GIB);
    if (!source)
        return EXIT_FAILURE;
    time_long_prompt(source);
    free(source);
    check(attnd_cache_drop(client, NULL, &error));
    attnd_disconnect(client);
    return EXIT_SUCCESS;
}
