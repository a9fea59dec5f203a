/* A prompt of a made-up model, whose pages are a function of the user, the model and every token so far. So a
 * wrong hit of any kind shows as wrong bytes. */
#pragma once

#include "client/attnd.h"

enum {
    PROMPT_LAYERS = 2,
    PROMPT_PAGE_BYTES = 2048,
    PROMPT_BLOCK_BYTES = PROMPT_LAYERS * PROMPT_PAGE_BYTES,
    PROMPT_ENTRY_BYTES = 8192, /* what a block counts for on disk */
    PROMPT_MOST_BLOCKS = 800,
};

struct prompt {
    uint8_t model;  /* every byte of its digest */
    int64_t window; /* in tokens */
    unsigned path;  /* prompts share their first 2n blocks if they agree in its lowest n bits */
    int64_t blocks;
    uint32_t author; /* stands for the user */
};

/* Looks the prompt up, writes the pages that were not found and seals them: through mapped slabs if `maps`
 * and the device is the CPU. `found` is in blocks. It fails the test if any page is wrong. */
attnd_status prompt_compute(attnd_client *client, const struct prompt *prompt, bool maps, int64_t *found,
                            attnd_error *error);

/* These fail the test on any error, and return the blocks that were found. The second writes nothing. */
int64_t prompt_complete(attnd_client *client, const struct prompt *prompt);
int64_t prompt_look_up(attnd_client *client, const struct prompt *prompt);
