/* Sequences that are found by their tokens, and whose pages the program reads and writes itself. */
#include <inttypes.h>

#include "client/lib/sequence.h"
#include "client/lib/staging.h"
#include "proto/op/error.h"
#include "proto/op/expect.h"
#include "proto/op/sized.h"

/* With no tokens there is no buffer. */
static attnd_status stage_tokens(attnd_client *client, const int64_t *tokens, int64_t count,
                                 attnd_buffer **buffer, attnd_error *error)
{
    *buffer = NULL;
    TRY(expect_range("count", count, 0, LIMIT_LENGTH, error));
    if (count == 0)
        return ATTND_OK;
    if (!tokens)
        return error_set(error, ATTND_INVALID, "tokens: is NULL, but count is %" PRId64, count);
    TRY(staging_take_buffer(client, (uint64_t)count * sizeof *tokens, buffer, error));
    memcpy((*buffer)->data, tokens, (size_t)count * sizeof *tokens);
    return ATTND_OK;
}

attnd_status attnd_sequence_match(attnd_client *client, attnd_queue *queue, const attnd_sequence_shape *shape,
                                  const attnd_model *model, const int64_t *tokens, int64_t count,
                                  attnd_sequence **sequence, int64_t *length, attnd_error *error)
{
    struct arguments arguments = {.count = count};
    struct results results = {0};
    attnd_buffer *buffer;
    attnd_model own;

    TRY(sequence_read_shape(shape, &arguments.shape, error));
    TRY(sized_read("model", &own, sizeof own, model, SIZE_THROUGH(attnd_model, window), error));
    TRY(argument_set_string("name", arguments.name, sizeof arguments.name, own.name ? own.name : "", error));
    memcpy(arguments.digest, own.digest, sizeof arguments.digest);
    arguments.window = own.window;
    TRY(stage_tokens(client, tokens, count, &buffer, error));

    struct outgoing outgoing = {VERB_SEQUENCE_MATCH, arguments, .queue = queue_proxy(queue),
                                .buffer = buffer_proxy(buffer)};
    attnd_status status = sequence_create(client, queue_of(queue), &outgoing, sequence, &results, error);
    *length = results.length;
    return staging_give_buffer(client, buffer, status);
}

attnd_status attnd_sequence_reserve(attnd_sequence *sequence, int64_t length, attnd_page *pages,
                                    attnd_error *error)
{
    attnd_client *client = sequence_of(sequence)->proxy.client;
    attnd_buffer *buffer = NULL;

    TRY(expect_range("length", length, 0, LIMIT_LENGTH, error));

    const int64_t entries = DIV_UP(length, ATTND_PAGE_TOKENS) * sequence->shape.layers;
    TRY(expect_within_limit("length", "its count of pages", entries, LIMIT_TABLE_ENTRIES, error));
    if (pages && entries > 0)
        TRY(staging_take_buffer(client, (uint64_t)entries * sizeof *pages, &buffer, error));

    attnd_status status = sequence_call(sequence, VERB_SEQUENCE_RESERVE,
                                        &(struct arguments){.length = length}, buffer, NULL, error);
    if (status == ATTND_OK && buffer)
        memcpy(pages, buffer->data, (size_t)entries * sizeof *pages);
    return staging_give_buffer(client, buffer, status);
}

attnd_status attnd_sequence_seal(attnd_sequence *sequence, int64_t length, const int64_t *tokens,
                                 int64_t count, attnd_error *error)
{
    attnd_client *client = sequence_of(sequence)->proxy.client;
    struct arguments arguments = {.length = length, .count = count};
    attnd_buffer *buffer;

    TRY(stage_tokens(client, tokens, count, &buffer, error));
    return staging_give_buffer(client, buffer,
                               sequence_call(sequence, VERB_SEQUENCE_SEAL, &arguments, buffer, NULL, error));
}

static attnd_status transfer(attnd_sequence *sequence, enum verb verb, int64_t first, int64_t count,
                             const attnd_buffer *buffer, uint64_t offset, attnd_error *error)
{
    struct arguments arguments = {.first = first, .count = count, .offset = offset};

    if (!buffer)
        return error_set(error, ATTND_INVALID, "buffer: is NULL");
    return sequence_call(sequence, verb, &arguments, buffer, NULL, error);
}

attnd_status attnd_sequence_read(attnd_sequence *sequence, int64_t first, int64_t count, attnd_buffer *buffer,
                                 uint64_t offset, attnd_error *error)
{
    return transfer(sequence, VERB_SEQUENCE_READ, first, count, buffer, offset, error);
}

attnd_status attnd_sequence_write(attnd_sequence *sequence, int64_t first, int64_t count,
                                  attnd_buffer *buffer, uint64_t offset, attnd_error *error)
{
    return transfer(sequence, VERB_SEQUENCE_WRITE, first, count, buffer, offset, error);
}

attnd_status attnd_cache_drop(attnd_client *client, const uint8_t *digest, attnd_error *error)
{
    struct arguments arguments = {.has_digest = digest != NULL};

    if (digest)
        memcpy(arguments.digest, digest, sizeof arguments.digest);
    return connection_lock_and_call(client, &(struct outgoing){VERB_CACHE_DROP, .arguments = arguments}, NULL,
                                    error);
}
