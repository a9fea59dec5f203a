/* One packet, through everything that the daemon does with it before it touches memory. What is accepted must
 * lie inside its buffers. */
#include "base/macros.h"
#include "daemon/device/work.h"
#include "proto/op/error.h"
#include "proto/wire/codec.h"
#include "proto/wire/message.h"
#include "tests/fuzz/fuzz.h"

#define NOWHERE ((char *)(1ULL << 46))

/* Every handle exists. A buffer's size goes by its number, from a page up to more than a machine has. */
static attnd_status resolve(struct resolver *resolver, const char *field, enum handle_kind kind, uint64_t id,
                            void **object, attnd_error *error)
{
    static attnd_buffer buffers[16];
    static attnd_sequence sequences[16];
    static attnd_queue queue;

    (void)resolver;
    if (id >= ARRAY_SIZE(buffers))
        return error_set(error, ATTND_NOT_FOUND, "%s: there is no such handle", field);
    buffers[id] = (attnd_buffer){id, 4 * KIB << 2 * id, id % 2 ? BUFFER_DEVICE : BUFFER_HOST, NOWHERE};
    sequences[id] = (attnd_sequence){id, {ATTND_BF16, 2, 2, 16, 24}};
    *object = kind == HANDLE_BUFFER  ? (void *)&buffers[id]
              : kind == HANDLE_QUEUE ? (void *)&queue
                                     : &sequences[id];
    return ATTND_OK;
}

static void require_inside(const struct view *view, const struct extent *extent, const attnd_buffer *buffer)
{
    const int64_t strides[] = {view->batch, view->head, view->row, view->column};
    __int128 size = type_size(view->type), low = (__int128)view->address - (uintptr_t)buffer->data,
             high = low;

    for (size_t axis = 0; axis < ARRAY_SIZE(strides); axis++) {
        if (extent->shape[axis] == 0)
            return;
        *(strides[axis] < 0 ? &low : &high) += size * strides[axis] * (extent->shape[axis] - 1);
    }
    REQUIRE(low >= 0 && high + size <= buffer->bytes && low % size == 0);
}

static attnd_status accept_op(const msgpack_object *map, enum verb verb, attnd_error *error)
{
    static struct resolver resolver = {.find = resolve};
    attnd_buffer *buffers[JOB_VIEWS];
    struct op_shape shape;
    struct work work;
    struct op op;

    TRY(codec_get_op(map, (attnd_kind)verb, &resolver, &op, error));
    TRY(op_validate(&op, &shape, error));
    TRY(op_validate_memory(&op, error));
    if (shape.is_empty)
        return ATTND_OK;
    lower_op(&op, &shape, &work.job, work.extents, buffers);
    for (unsigned i = 0; i < JOB_VIEWS; i++)
        if (buffers[i])
            require_inside(job_view(&work.job, i), &work.extents[i], buffers[i]);
    return ATTND_OK;
}

static attnd_status accept_packet(struct wire_parser *parser, const char *packet, size_t length,
                                  attnd_error *error)
{
    struct arguments arguments = {0};
    struct request_message request;
    msgpack_object message;

    TRY(wire_parse(parser, packet, length, &message, error));
    TRY(message_get_request(&message, &request, error));
    if (verb_is_op(request.verb))
        return accept_op(request.arguments, request.verb, error);
    TRY(codec_get_arguments(request.arguments, request.verb, &arguments, error));
    if (request.verb == VERB_SEQUENCE_NEW)
        return sequence_shape_validate(&arguments.shape, error);
    return arguments.op && verb_is_op(arguments.verb) ? accept_op(arguments.op, arguments.verb, error)
                                                      : ATTND_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct wire_parser parser;

    REQUIRE(wire_parser_init(&parser, NULL) == ATTND_OK);

    attnd_status status = accept_packet(&parser, (const char *)data, size, &error);
    REQUIRE(status == ATTND_OK || (status == error.status && error.message[0]));
    wire_parser_destroy(&parser);
    return 0;
}
