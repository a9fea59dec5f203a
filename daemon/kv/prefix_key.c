#include "daemon/kv/prefix_key.h"

#include <stdlib.h>

#include "os/clock.h"
#include "proto/op/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys are over little-endian numbers");

struct prefix_key prefix_root(const uint8_t digest[ATTND_DIGEST_BYTES], const struct sequence_shape *shape)
{
    static const char label[] = "attnd prefix 1";
    const uint32_t numbers[] = {shape->dtype, shape->layers, shape->kv_heads, shape->head_dim,
                                shape->head_dim_v};
    uint8_t message[sizeof label + ATTND_DIGEST_BYTES + sizeof numbers];
    struct prefix_key root;

    memcpy(message, label, sizeof label);
    memcpy(message + sizeof label, digest, ATTND_DIGEST_BYTES);
    memcpy(message + sizeof label + ATTND_DIGEST_BYTES, numbers, sizeof numbers);
    sha256(message, sizeof message, root.bytes);
    return root;
}

attnd_status prompt_init(struct prompt *prompt, struct account *account, const char *tokens, int64_t count,
                         attnd_error *error)
{
    *prompt = (struct prompt){
        .tokens = tokens, .token_count = count, .key_count = (size_t)count / ATTND_PAGE_TOKENS};
    if (prompt->key_count == 0)
        return ATTND_OK;
    TRY(charge_add(&prompt->bytes, account, RESOURCE_HOST_BYTES, prompt->key_count * sizeof *prompt->keys,
                   error));
    prompt->keys = malloc(prompt->key_count * sizeof *prompt->keys);
    return prompt->keys ? ATTND_OK : error_no_memory(error);
}

void prompt_destroy(struct prompt *prompt)
{
    free(prompt->keys);
    charge_repay(&prompt->bytes);
}

attnd_status prompt_hash(struct prompt *prompt, const struct prefix_key *root, uint64_t until_ns)
{
    struct {
        struct prefix_key parent;
        int64_t tokens[ATTND_PAGE_TOKENS];
    } message;

    while (prompt->hashed < prompt->key_count) {
        const size_t i = prompt->hashed++;

        message.parent = i > 0 ? prompt->keys[i - 1] : *root;
        memcpy(message.tokens, prompt->tokens + i * sizeof message.tokens, sizeof message.tokens);
        sha256(&message, sizeof message, prompt->keys[i].bytes);
        if (prompt->hashed < prompt->key_count && clock_ns() >= until_ns)
            return ATTND_PENDING;
    }
    return ATTND_OK;
}
