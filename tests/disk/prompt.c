#include "tests/disk/prompt.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "proto/op/error.h"
#include "tests/support/harness.h"

struct run {
    const struct prompt *prompt;
    int64_t tokens[PROMPT_MOST_BLOCKS * ATTND_PAGE_TOKENS];
    uint64_t states[PROMPT_MOST_BLOCKS]; /* after each block */
    attnd_buffer *buffer;
    attnd_sequence *sequence;
};

/* The stored sample was made with this, so it never changes. */
static uint64_t mix(uint64_t state, uint64_t value)
{
    state = (state ^ value) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
}

static void run_init(struct run *run, const struct prompt *prompt)
{
    uint64_t state = mix(prompt->model, (uint64_t)prompt->author << 8);

    run->prompt = prompt;
    run->buffer = NULL;
    run->sequence = NULL;
    for (int64_t i = 0; i < prompt->blocks * ATTND_PAGE_TOKENS; i++) {
        const int64_t block = i / ATTND_PAGE_TOKENS;

        run->tokens[i] = i % 50 + (prompt->path >> MIN(block / 2, 31) & 1);
        run->states[block] = state = mix(state, (uint64_t)run->tokens[i]);
    }
}

static void run_destroy(struct run *run)
{
    attnd_sequence_free(run->sequence);
    attnd_buffer_free(run->buffer);
}

static void fill_page(const struct run *run, int64_t block, unsigned layer, char *page)
{
    uint64_t state = mix(run->states[block], layer);

    for (unsigned at = 0; at < PROMPT_PAGE_BYTES; at += sizeof state) {
        state = mix(state, at);
        memcpy(page + at, &state, sizeof state);
    }
}

static attnd_status run_verify(struct run *run, int64_t blocks, attnd_error *error)
{
    const int64_t window = run->prompt->window;
    const int64_t first = window ? MAX(blocks * ATTND_PAGE_TOKENS - window, 0) / ATTND_PAGE_TOKENS : 0;
    const char *page = attnd_buffer_data(run->buffer);
    char expected[PROMPT_PAGE_BYTES];

    if (blocks > 0)
        TRY(attnd_sequence_read(run->sequence, first, blocks - first, run->buffer, 0, error));
    for (int64_t block = first; block < blocks; block++) {
        for (unsigned layer = 0; layer < PROMPT_LAYERS; layer++, page += PROMPT_PAGE_BYTES) {
            fill_page(run, block, layer, expected);
            if (memcmp(page, expected, sizeof expected) != 0)
                ck_abort_msg("layer %u of block %d is wrong", layer, (int)block);
        }
    }
    return ATTND_OK;
}

static attnd_status run_match(struct run *run, attnd_client *client, int64_t *found, attnd_error *error)
{
    const struct prompt *prompt = run->prompt;
    const attnd_sequence_shape shape = {sizeof shape, ATTND_FP16, PROMPT_LAYERS, 1, 8, 8};
    attnd_model model = {.size = sizeof model, .name = "made up", .window = prompt->window};
    attnd_page_layout layout = {.size = sizeof layout};
    int64_t length;

    memset(model.digest, prompt->model, sizeof model.digest);
    TRY(attnd_buffer_new(client, (uint64_t)prompt->blocks * PROMPT_BLOCK_BYTES, &run->buffer, error));
    TRY(attnd_sequence_match(client, NULL, &shape, &model, run->tokens, prompt->blocks * ATTND_PAGE_TOKENS,
                             &run->sequence, &length, error));
    attnd_sequence_get_layout(run->sequence, &layout);
    if (layout.bytes != PROMPT_PAGE_BYTES || layout.v_offset != PROMPT_PAGE_BYTES / 2 || layout.k_row != 8)
        ck_abort_msg("a page's layout is part of the stored format");
    *found = length / ATTND_PAGE_TOKENS;
    return run_verify(run, *found, error);
}

static void cleanup_slab(attnd_slab **slab)
{
    attnd_slab_close(*slab);
}

static attnd_status run_write_mapped(struct run *run, int64_t first, int64_t end, attnd_error *error)
{
    static attnd_page pages[PROMPT_MOST_BLOCKS][PROMPT_LAYERS];

    TRY(attnd_sequence_reserve(run->sequence, end * ATTND_PAGE_TOKENS, pages[0], error));
    for (int64_t block = first; block < end; block++) {
        for (unsigned layer = 0; layer < PROMPT_LAYERS; layer++) {
            CLEANUP(cleanup_slab) attnd_slab *slab = NULL;

            TRY(attnd_slab_open(run->sequence, pages[block][layer].slab, &slab, error));
            if (!slab->data)
                return ATTND_UNSUPPORTED;
            fill_page(run, block, layer, (char *)slab->data + pages[block][layer].offset);
        }
    }
    return ATTND_OK;
}

static attnd_status run_write(struct run *run, int64_t first, int64_t end, bool maps, attnd_error *error)
{
    attnd_status status = maps ? run_write_mapped(run, first, end, error) : ATTND_UNSUPPORTED;
    char *page = attnd_buffer_data(run->buffer);

    if (status != ATTND_UNSUPPORTED)
        return status;
    TRY(attnd_sequence_reserve(run->sequence, end * ATTND_PAGE_TOKENS, NULL, error));
    for (int64_t block = first; block < end; block++)
        for (unsigned layer = 0; layer < PROMPT_LAYERS; layer++, page += PROMPT_PAGE_BYTES)
            fill_page(run, block, layer, page);
    return attnd_sequence_write(run->sequence, first, end - first, run->buffer, 0, error);
}

attnd_status prompt_compute(attnd_client *client, const struct prompt *prompt, bool maps, int64_t *found,
                            attnd_error *error)
{
    const int64_t step = MAX(prompt->blocks / 8, 3);
    CLEANUP(run_destroy) struct run run;

    run_init(&run, prompt);
    TRY(run_match(&run, client, found, error));
    for (int64_t first = *found; first < prompt->blocks; first += step) {
        const int64_t end = MIN(first + step, prompt->blocks), length = end * ATTND_PAGE_TOKENS;

        TRY(run_write(&run, first, end, maps, error));
        TRY(attnd_sequence_seal(run.sequence, length, run.tokens, length, error));
    }
    return run_verify(&run, prompt->blocks, error);
}

int64_t prompt_complete(attnd_client *client, const struct prompt *prompt)
{
    int64_t found = 0;

    ASSERT_OK(prompt_compute(client, prompt, false, &found, &error));
    return found;
}

int64_t prompt_look_up(attnd_client *client, const struct prompt *prompt)
{
    CLEANUP(run_destroy) struct run run;
    int64_t found = 0;

    run_init(&run, prompt);
    ASSERT_OK(run_match(&run, client, &found, &error));
    return found;
}
