/* A toy model for tests of the prefix cache. As in a real one, a token's K and V depend on the model and on
 * every token up to it, so a page from another prompt never passes for the right one. Its keys are zero, so
 * attention gives the mean of the values. Whatever goes wrong fails the test. */
#pragma once

#include "tests/support/expect.h"

enum {
    PAGE = ATTND_PAGE_TOKENS,
    LAYERS = 2,
    DIM = 64,
    PAGE_BYTES = 2 * PAGE * DIM * 2,
    BLOCK_BYTES = LAYERS * PAGE_BYTES,
    MOST_PAGES = 48,
    MOST_TOKENS = MOST_PAGES * PAGE,
};

/* bf16, with one KV head. */
extern const attnd_sequence_shape toy_shape;

struct toy {
    attnd_client *client;
    attnd_model model;
    int64_t tokens[MOST_TOKENS];
};

/* Toys with the same number are the same model. Their prompts start out the same too. */
void toy_init(struct toy *toy, attnd_client *client, uint8_t number);

/* Gives the prompt other tokens from there on. */
void toy_branch(struct toy *toy, int64_t from, int64_t variant);

/* `length` may be NULL. */
attnd_sequence *toy_match(const struct toy *toy, int64_t count, int64_t *length);

/* How many of the first `count` tokens are cached. It checks their pages. */
int64_t toy_cached(const struct toy *toy, int64_t count);

/* The values of tokens [from, to), as bf16 [to - from][DIM]. */
void toy_values(const struct toy *toy, uint32_t layer, int64_t from, int64_t to, uint16_t *rows);

/* These act on the tokens of [from, to) that lie in that page. */
void toy_fill_page(const struct toy *toy, uint32_t layer, int64_t page, int64_t from, int64_t to,
                   void *bytes);
void toy_check_page(const struct toy *toy, uint32_t layer, int64_t page, int64_t from, int64_t to,
                    const void *bytes);

/* Reserves, and writes by copying. It does not seal. */
void toy_write(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to);

/* Reads by copying. */
void toy_check(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to);

/* Matches, writes the rest and seals, so that the first `count` tokens are cached. */
void toy_cache(const struct toy *toy, int64_t count);

/* Appends by ops. */
void toy_append(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to);

/* Checks attention's result over tokens [from, to). */
void toy_check_mean(const struct toy *toy, uint32_t layer, int64_t from, int64_t to, const float out[DIM]);

/* An op from the last of `to` tokens, with a window that starts at `from`. It checks the result, if there is
 * one. */
attnd_status toy_attend(const struct toy *toy, attnd_sequence *sequence, int64_t from, int64_t to,
                        attnd_error *error);
