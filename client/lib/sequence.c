#include "client/lib/sequence.h"

#include "base/cleanup.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/op/tensor.h"

attnd_status sequence_create(attnd_client *client, const struct queue *queue, struct outgoing *outgoing,
                             attnd_sequence **sequence, struct results *results, attnd_error *error)
{
    AUTO_FREE struct sequence *made = malloc(sizeof *made);

    if (!made)
        return error_no_memory(error);
    *made = (struct sequence){.proxy = {made, .id = &made->wire.id}};
    TRY(proxy_create(client, &made->proxy, outgoing, results, NULL, error));
    made->queue = queue ? queue : &client->first_queue;
    made->wire.shape = results->shape;
    made->layout = results->layout;
    made->layout.size = sizeof made->layout;
    *sequence = &TAKE(made)->wire;
    return ATTND_OK;
}

attnd_status sequence_read_shape(const attnd_sequence_shape *given, struct sequence_shape *shape,
                                 attnd_error *error)
{
    attnd_sequence_shape own;

    TRY(sized_read("shape", &own, sizeof own, given, SIZE_THROUGH(attnd_sequence_shape, head_dim_v), error));
    if (!dtype_size(own.dtype))
        return error_set(error, ATTND_INVALID, "dtype: %d is none of attnd_dtype", own.dtype);
    *shape = (struct sequence_shape){own.dtype, own.layers, own.kv_heads, own.head_dim, own.head_dim_v};
    return ATTND_OK;
}

attnd_status attnd_sequence_new(attnd_client *client, attnd_queue *queue, const attnd_sequence_shape *shape,
                                attnd_sequence **sequence, attnd_error *error)
{
    struct outgoing outgoing = {VERB_SEQUENCE_NEW, .queue = queue_proxy(queue)};

    TRY(sequence_read_shape(shape, &outgoing.arguments.shape, error));
    return sequence_create(client, queue_of(queue), &outgoing, sequence, &(struct results){0}, error);
}

attnd_status attnd_sequence_fork(attnd_sequence *sequence, attnd_sequence **fork, attnd_error *error)
{
    const struct sequence *source = sequence_of(sequence);
    struct outgoing outgoing = {VERB_SEQUENCE_FORK, .sequence = &source->proxy};

    return sequence_create(source->proxy.client, source->queue, &outgoing, fork, &(struct results){0}, error);
}

attnd_status attnd_sequence_open(attnd_client *client, attnd_queue *queue, const char *name,
                                 attnd_sequence **sequence, attnd_error *error)
{
    struct outgoing outgoing = {VERB_SEQUENCE_OPEN, .queue = queue_proxy(queue)};

    TRY(argument_set_string("name", outgoing.arguments.name, sizeof outgoing.arguments.name, name, error));
    return sequence_create(client, queue_of(queue), &outgoing, sequence, &(struct results){0}, error);
}

attnd_status sequence_call(attnd_sequence *sequence, enum verb verb, const struct arguments *arguments,
                           const attnd_buffer *buffer, struct results *results, attnd_error *error)
{
    const struct proxy *proxy = &sequence_of(sequence)->proxy;
    struct outgoing outgoing = {verb, *arguments, .buffer = buffer_proxy(buffer), .sequence = proxy};

    return connection_lock_and_call(proxy->client, &outgoing, results, error);
}

attnd_status attnd_sequence_publish(attnd_sequence *sequence, const char *name, attnd_error *error)
{
    struct arguments arguments = {0};

    TRY(argument_set_string("name", arguments.name, sizeof arguments.name, name, error));
    return sequence_call(sequence, VERB_SEQUENCE_PUBLISH, &arguments, NULL, NULL, error);
}

attnd_status attnd_sequence_truncate(attnd_sequence *sequence, int64_t length, attnd_error *error)
{
    return sequence_call(sequence, VERB_SEQUENCE_TRUNCATE, &(struct arguments){.length = length}, NULL, NULL,
                         error);
}

attnd_status attnd_sequence_length(attnd_sequence *sequence, uint32_t layer, int64_t *length,
                                   attnd_error *error)
{
    struct results results;

    TRY(sequence_call(sequence, VERB_SEQUENCE_LENGTH, &(struct arguments){.layer = layer}, NULL, &results,
                      error));
    *length = results.length;
    return ATTND_OK;
}

void attnd_sequence_get_shape(const attnd_sequence *sequence, attnd_sequence_shape *shape)
{
    const struct sequence_shape *kept = &sequence->shape;
    attnd_sequence_shape own = {sizeof own,     kept->dtype,    kept->layers,
                                kept->kv_heads, kept->head_dim, kept->head_dim_v};

    sized_write("shape", shape, &own, sizeof own, NULL);
}

void attnd_sequence_get_layout(const attnd_sequence *sequence, attnd_page_layout *layout)
{
    sized_write("layout", layout, &sequence_of(sequence)->layout, sizeof *layout, NULL);
}

void attnd_sequence_free(attnd_sequence *sequence)
{
    if (sequence)
        proxy_free(&sequence_of(sequence)->proxy);
}
