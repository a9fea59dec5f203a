#include "client/lib/request.h"

#include "os/clock.h"
#include "proto/op/error.h"
#include "proto/wire/message.h"

/* A full socket drains as replies are read, and otherwise is tried again after this long. */
#define RESEND_NS NS_PER_MS

/* It is lost if the socket is full. */
static void try_to_notify(attnd_client *client, enum verb verb, const struct arguments *arguments)
{
    struct wire_writer writer;

    wire_writer_init(&writer, client->outgoing, sizeof client->outgoing);
    message_put_notification(&writer, verb);
    codec_put(&writer, &argument_fields, verb, arguments, 0);
    packet_send(client->socket, writer.data, writer.length, OS_NO_HANDLE);
}

static void request_finish(attnd_request *request)
{
    attnd_client *client = request->client;

    request->is_done = true;
    list_remove(&request->link);
    if (!request->is_abandoned) {
        list_append(&client->finished, &request->link);
        return;
    }
    os_close(&request->results.fd);
    if (request->results.handle)
        try_to_notify(client, VERB_FREE, &(struct arguments){.handle = request->results.handle});
    client->abandoned_count--;
    free(request);
}

attnd_status requests_explain_interruption(const attnd_client *client, attnd_error *error)
{
    if (client->close_reason.status != ATTND_OK)
        return error_set(error, client->close_reason.status, "%s", client->close_reason.message);
    return error_set(error, ATTND_INTERRUPTED, "the daemon went away during the call; try it again");
}

void requests_hang_up(attnd_client *client)
{
    poller_remove(&client->poller, client->socket);
    client_close_socket(client);
    client->generation++;
    list_for_each_safe (attnd_request, request, &client->pending, link) {
        requests_explain_interruption(client, &request->error);
        request_finish(request);
    }
}

void requests_destroy(attnd_client *client)
{
    list_splice(&client->finished, &client->pending);
    list_for_each_safe (attnd_request, request, &client->finished, link)
        if (request->is_submitted || request->is_abandoned)
            free(request);
}

static attnd_status keep_hello_reply(attnd_client *client, size_t length, attnd_error *error)
{
    char *hello_reply = realloc(client->hello_reply, length);

    if (!hello_reply)
        return error_no_memory(error);
    client->hello_reply = memcpy(hello_reply, client->incoming, length);
    client->hello_reply_bytes = length;
    return ATTND_OK;
}

static void request_take_reply(attnd_request *request, const struct reply_message *reply, size_t length,
                               struct packet_handles *handles)
{
    if (reply->failure)
        message_get_failure(reply->failure, &request->error);
    else if (codec_get_results(reply->results, &result_fields, request->verb, &request->results,
                               &request->error))
        request->error.status = ATTND_PROTOCOL;
    else if (request->verb == VERB_HELLO)
        keep_hello_reply(request->client, length, &request->error);
    else if (request->verb == VERB_SLAB_OPEN && handles->count > 0)
        request->results.fd = os_take(&handles->list[0]);
    request_finish(request);
}

/* A failure here is the connection's, and no single request's. */
static attnd_status requests_deliver(attnd_client *client, size_t length, struct packet_handles *handles,
                                     attnd_error *error)
{
    struct reply_message reply;
    msgpack_object message;

    if (length > sizeof client->incoming)
        return error_set(error, ATTND_PROTOCOL, "packet: the daemon sent %zu bytes", length);
    TRY(wire_parse(&client->parser, client->incoming, length, &message, error));
    TRY(message_get_reply(&message, &reply, error));
    list_for_each (attnd_request, request, &client->pending, link) {
        if (request->id == reply.id) {
            request_take_reply(request, &reply, length, handles);
            return ATTND_OK;
        }
    }
    if (reply.failure)
        return message_get_failure(reply.failure, error);
    return error_set(error, ATTND_PROTOCOL, "id: the daemon answered %u, which was not asked", reply.id);
}

static void wait_until_readable(attnd_client *client, uint64_t until_ns)
{
    if (until_ns != CLOCK_NEVER && until_ns <= clock_ns())
        return;
    client->is_reading = true;
    client_leave(client, ATTND_OK);
    socket_wait(client->socket, until_ns);
    pthread_mutex_lock(&client->lock);
    client->is_reading = false;
}

bool requests_pump(attnd_client *client, uint64_t until_ns)
{
    struct packet_handles handles;
    size_t length;

    if (client->socket == OS_NO_SOCKET)
        return false;
    if (client->is_reading) {
        client_wait_for_change(client, until_ns);
        return false;
    }
    wait_until_readable(client, until_ns);

    enum packet_result result =
        packet_receive(client->socket, client->incoming, sizeof client->incoming, &length, &handles);
    if (result == PACKET_CLOSED || result == PACKET_FAILED ||
        (result == PACKET_DONE &&
         requests_deliver(client, length, &handles, &client->close_reason) != ATTND_OK))
        requests_hang_up(client);
    for (unsigned i = 0; i < handles.count; i++)
        os_close(&handles.list[i]);
    pthread_cond_broadcast(&client->changed);
    return result != PACKET_WOULD_BLOCK;
}

static bool request_appends_to(const attnd_request *request, const attnd_sequence *sequence)
{
    for (uint32_t i = 0; i < request->appended_count; i++)
        if (request->appended[i] == sequence)
            return true;
    return false;
}

/* Whether the sequence has an append whose result the program has not collected. */
static bool sequence_is_chained(attnd_client *client, const attnd_sequence *sequence)
{
    list_for_each (attnd_request, request, &client->pending, link)
        if (request_appends_to(request, sequence))
            return true;
    list_for_each (attnd_request, request, &client->finished, link)
        if (request->error.status != ATTND_OK && request_appends_to(request, sequence))
            return true;
    return false;
}

bool requests_are_ahead(attnd_client *client, const struct queue *queue)
{
    list_for_each (attnd_request, request, &client->pending, link)
        if (request->queue == queue)
            return true;
    list_for_each (attnd_request, request, &client->finished, link)
        if (request->queue == queue && request->appended_count > 0 && request->error.status != ATTND_OK)
            return true;
    return false;
}

/* Whether it is this client's, and known to the present daemon. */
static attnd_status proxy_check(const attnd_client *client, const char *field, const struct proxy *proxy,
                                attnd_error *error)
{
    if (proxy->client != client)
        return error_set(error, ATTND_NOT_FOUND, "%s: its handle belongs to another client", field);
    if (proxy->generation != client->generation)
        return error_set(error, ATTND_LOST,
                         "%s: was lost when the daemon restarted; free it and make it again", field);
    return ATTND_OK;
}

/* The daemon would refuse sequences of several queues too, but could then fail later requests on only one of
 * them. */
static attnd_status resolve_sequences(attnd_client *client, struct op *op, attnd_error *error)
{
    const attnd_op *args = &op->args;

    op->chained.count = 0;
    for (uint32_t i = 0; i < args->sequence_count; i++) {
        const struct sequence *sequence = sequence_of(args->sequences[i]);

        TRY(proxy_check(client, "sequences", &sequence->proxy, error));
        if (sequence->queue != sequence_of(args->sequences[0])->queue)
            return error_set(error, ATTND_INVALID, "sequences: numbers 0 and %u belong to different queues",
                             i);
        op->chained.follows[i] = sequence_is_chained(client, &sequence->wire);
        if (op->chained.follows[i])
            op->chained.count = args->sequence_count;
    }
    return ATTND_OK;
}

static attnd_status resolve_op(attnd_client *client, struct op *op, attnd_error *error)
{
    const attnd_queue *queue = op->args.queue;

    op_for_each_tensor (given, op) {
        const attnd_tensor *tensor = &given->tensor;

        if (tensor->buffer)
            TRY(proxy_check(client, given->name, &buffer_of(tensor->buffer)->proxy, error));
    }
    TRY(resolve_sequences(client, op, error));
    return queue ? proxy_check(client, "queue", &queue_of(queue)->proxy, error) : ATTND_OK;
}

static attnd_status resolve_argument(attnd_client *client, const char *field, const struct proxy *proxy,
                                     uint64_t *id, attnd_error *error)
{
    if (proxy) {
        TRY(proxy_check(client, field, proxy, error));
        *id = *proxy->id;
    }
    return ATTND_OK;
}

static attnd_status resolve_arguments(attnd_client *client, struct outgoing *outgoing, attnd_error *error)
{
    struct arguments *arguments = &outgoing->arguments;

    if (outgoing->sequence)
        arguments->chained =
            sequence_is_chained(client, &CONTAINER_OF(outgoing->sequence, struct sequence, proxy)->wire);
    TRY(resolve_argument(client, "handle", outgoing->handle, &arguments->handle, error));
    TRY(resolve_argument(client, "queue", outgoing->queue, &arguments->queue, error));
    TRY(resolve_argument(client, "buffer", outgoing->buffer, &arguments->buffer, error));
    return resolve_argument(client, "sequence", outgoing->sequence, &arguments->sequence, error);
}

/* An id of 0 makes a notification. */
static attnd_status outgoing_encode(attnd_client *client, struct outgoing *outgoing, uint32_t id,
                                    struct wire_writer *writer, attnd_error *error)
{
    wire_writer_init(writer, client->outgoing, sizeof client->outgoing);
    if (id)
        message_put_request(writer, id, outgoing->verb);
    else
        message_put_notification(writer, outgoing->verb);
    if (!verb_is_op(outgoing->verb)) {
        TRY(resolve_arguments(client, outgoing, error));
        codec_put(writer, &argument_fields, outgoing->verb, &outgoing->arguments, outgoing->op != NULL);
        if (outgoing->op)
            wire_put_string(writer, "op");
    }
    if (outgoing->op) {
        TRY(resolve_op(client, outgoing->op, error));
        codec_put(writer, &op_fields, (enum verb)outgoing->op->args.kind, outgoing->op, 0);
    }
    return ATTND_OK;
}

/* On the present connection. ATTND_INTERRUPTED means that the daemon never saw the message. */
static attnd_status outgoing_send(attnd_client *client, struct outgoing *outgoing, uint32_t id,
                                  attnd_error *error)
{
    uint64_t generation = client->generation;
    struct wait wait = wait_begin(client);
    struct wire_writer writer;

    while (client->socket != OS_NO_SOCKET && client->generation == generation) {
        TRY(outgoing_encode(client, outgoing, id, &writer, error));

        enum packet_result result = packet_send(client->socket, writer.data, writer.length,
                                                outgoing->memory ? *outgoing->memory : OS_NO_HANDLE);
        if (result == PACKET_DONE)
            return ATTND_OK;
        if (result == PACKET_FAILED)
            return error_from_errno(error, "cannot send %s", verb_names[outgoing->verb]);
        requests_pump(client, clock_ns() + RESEND_NS);
        TRY(wait_continue(client, &wait, error));
    }
    return requests_explain_interruption(client, error);
}

attnd_status request_send(attnd_client *client, struct outgoing *outgoing, attnd_request *request,
                          attnd_error *error)
{
    request->client = client;
    request->verb = outgoing->verb;
    request->results.fd = OS_NO_HANDLE;
    request->id = ++client->last_request_id ? client->last_request_id : ++client->last_request_id;
    TRY(outgoing_send(client, outgoing, request->id, error));
    list_append(&client->pending, &request->link);
    return ATTND_OK;
}

attnd_status request_await(attnd_request *request, uint64_t until_ns, attnd_error *error)
{
    struct wait wait = wait_begin(request->client);
    attnd_status status = ATTND_OK;

    while (!request->is_done && status == ATTND_OK) {
        bool has_delivered = requests_pump(request->client, MIN(until_ns, wait.ask_ns));

        if (!has_delivered && until_ns != CLOCK_NEVER && clock_ns() >= until_ns)
            status = ATTND_PENDING;
        else if (!request->is_done)
            status = wait_continue(request->client, &wait, error);
    }
    if (!request->is_done)
        return status;
    list_remove(&request->link);
    return ATTND_OK;
}

attnd_status request_complete(attnd_request *request, attnd_error *error)
{
    attnd_status status = request_await(request, CLOCK_NEVER, error);

    if (status == ATTND_OK)
        return request_outcome(request, error);
    request_abandon(request);
    return status;
}

/* Without memory for the copy, the reply will answer no request, and so will end the connection. */
void request_abandon(attnd_request *request)
{
    attnd_client *client = request->client;

    list_remove(&request->link);
    if (request->is_done)
        return;
    if (verb_is_op(request->verb))
        try_to_notify(client, VERB_CANCEL, &(struct arguments){.request = request->id});

    attnd_request *copy = malloc(sizeof *copy);
    if (!copy)
        return;
    *copy = (attnd_request){.client = client,
                            .id = request->id,
                            .verb = request->verb,
                            .is_abandoned = true,
                            .results.fd = OS_NO_HANDLE,
                            .queue = request->queue};
    list_append(&client->pending, &copy->link);
    client->abandoned_count++;
}

attnd_status request_outcome(const attnd_request *request, attnd_error *error)
{
    if (request->error.status == ATTND_OK)
        return ATTND_OK;
    return error_set(error, request->error.status, "%s", request->error.message);
}

attnd_status request_notify(attnd_client *client, struct outgoing *outgoing, attnd_error *error)
{
    return outgoing_send(client, outgoing, 0, error);
}
