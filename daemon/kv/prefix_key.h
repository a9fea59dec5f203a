/* A key names PAGE_ROWS tokens together with all that came before them, and the model that saw them. Keys are
 * stored on disk, so how they are made never changes:
 *
 *     root = SHA-256("attnd prefix 1\0" | digest | dtype | layers | kv_heads | head_dim | head_dim_v)
 *     key  = SHA-256(the key before it, or the root | 64 tokens)
 *
 * The shape's numbers have 32 bits and the tokens 64, all little-endian. Any thread. */
#pragma once

#include <string.h>

#include "daemon/account.h"
#include "os/sha256.h"
#include "proto/op/handle.h"

struct prefix_key {
    uint8_t bytes[SHA256_BYTES];
};

static inline bool prefix_keys_are_equal(const struct prefix_key *a, const struct prefix_key *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

struct prefix_key prefix_root(const uint8_t digest[ATTND_DIGEST_BYTES], const struct sequence_shape *shape);

/* A request's tokens, and the keys of their full pages. Zeroed, it may be destroyed. */
struct prompt {
    const char *tokens; /* int64, in a client's memory */
    int64_t token_count;
    size_t key_count, hashed;
    struct prefix_key *keys;
    struct charge bytes;
};

attnd_status prompt_init(struct prompt *prompt, struct account *account, const char *tokens, int64_t count,
                         attnd_error *error);
void prompt_destroy(struct prompt *prompt);

/* Computes more of the keys. It returns ATTND_PENDING if some are left at that time. */
attnd_status prompt_hash(struct prompt *prompt, const struct prefix_key *root, uint64_t until_ns);
