#include "base/cleanup.h"
#include "client/lib/proxy.h"
#include "os/handle.h"
#include "os/shm.h"
#include "proto/op/error.h"
#include "proto/op/sized.h"
#include "proto/op/tensor.h"

#define TENSOR_ALIGNMENT 256

static attnd_status buffer_restore(struct proxy *proxy, attnd_error *error)
{
    const struct buffer *buffer = CONTAINER_OF(proxy, struct buffer, proxy);
    struct arguments arguments = {0};
    struct results results;

    if (buffer->wire.kind != BUFFER_HOST)
        return ATTND_OK;
    return proxy_recreate(proxy, &(struct outgoing){VERB_BUFFER_SHARE, &arguments, .memory = &buffer->shm},
                          &results, error);
}

static void buffer_destroy(struct proxy *proxy)
{
    struct buffer *buffer = CONTAINER_OF(proxy, struct buffer, proxy);

    if (buffer->wire.data)
        shm_unmap(buffer->wire.data, buffer->wire.bytes);
    os_close(&buffer->shm);
    free(buffer);
}

static const struct proxy_type buffer_type = {buffer_restore, buffer_destroy};

static void buffer_cleanup(struct buffer **buffer)
{
    if (*buffer)
        buffer_destroy(&(*buffer)->proxy);
}

static struct buffer *buffer_new(enum buffer_kind kind, uint64_t bytes)
{
    struct buffer *buffer = malloc(sizeof *buffer);

    if (buffer)
        *buffer = (struct buffer){
            .wire = {.bytes = bytes, .kind = kind},
            .proxy = {.type = &buffer_type, .id = &buffer->wire.id},
            .shm = OS_NO_HANDLE,
        };
    return buffer;
}

/* On success the buffer passes from `made` to `buffer`. */
static attnd_status buffer_create(attnd_client *client, struct buffer **made, const struct outgoing *outgoing,
                                  attnd_buffer **buffer, attnd_error *error)
{
    struct results results;

    if (!*made)
        return error_no_memory(error);
    TRY(client_enter(client, error));
    TRY(client_leave(client, proxy_create(client, &(*made)->proxy, outgoing, &results, error)));
    *buffer = &TAKE(*made)->wire;
    return ATTND_OK;
}

/* Takes `shm`. */
static attnd_status buffer_share(attnd_client *client, os_handle *shm, uint64_t bytes, attnd_buffer **buffer,
                                 attnd_error *error)
{
    CLEANUP(buffer_cleanup) struct buffer *made = buffer_new(BUFFER_HOST, bytes);
    struct arguments arguments = {0};

    if (!made)
        return error_no_memory(error);
    made->shm = os_take(shm);
    TRY(shm_map(made->shm, bytes, &made->wire.data, error));
    return buffer_create(client, &made,
                         &(struct outgoing){VERB_BUFFER_SHARE, &arguments, .memory = &made->shm}, buffer,
                         error);
}

attnd_status attnd_buffer_new(attnd_client *client, uint64_t bytes, attnd_buffer **buffer, attnd_error *error)
{
    AUTO_CLOSE os_handle shm = OS_NO_HANDLE;

    TRY(shm_new(bytes, &shm, error));
    return buffer_share(client, &shm, bytes, buffer, error);
}

attnd_status attnd_buffer_from_memfd(attnd_client *client, int fd, attnd_buffer **buffer, attnd_error *error)
{
    AUTO_CLOSE os_handle own = OS_NO_HANDLE;
    os_handle given;
    uint64_t bytes;

    TRY(os_handle_of_fd(fd, &given, error));
    TRY(shm_check(given, &bytes, error));
    TRY(os_duplicate(given, &own, error));
    return buffer_share(client, &own, bytes, buffer, error);
}

attnd_status attnd_buffer_new_device(attnd_client *client, attnd_queue *queue, uint64_t bytes,
                                     attnd_buffer **buffer, attnd_error *error)
{
    CLEANUP(buffer_cleanup) struct buffer *made = buffer_new(BUFFER_DEVICE, bytes);
    struct arguments arguments = {.bytes = bytes};

    return buffer_create(client, &made,
                         &(struct outgoing){VERB_BUFFER_NEW, &arguments, .queue = queue_proxy(queue)}, buffer,
                         error);
}

attnd_status attnd_buffer_import(attnd_client *client, const attnd_import *import, attnd_buffer **buffer,
                                 attnd_error *error)
{
    struct arguments arguments = {0};
    os_handle memory = OS_NO_HANDLE;
    attnd_import own;

    TRY(sized_read("import", &own, sizeof own, import, SIZE_THROUGH(attnd_import, pci_address), error));
    TRY(argument_set_string("pci_address", arguments.pci_address, sizeof arguments.pci_address,
                            own.pci_address, error));
    arguments.bytes = own.bytes;
    arguments.has_ipc_handle = own.ipc_handle;
    if (own.ipc_handle)
        memcpy(arguments.ipc_handle, own.ipc_handle, sizeof arguments.ipc_handle);
    else
        TRY(os_handle_of_fd(own.fd, &memory, error));

    CLEANUP(buffer_cleanup) struct buffer *made = buffer_new(BUFFER_IMPORTED, own.bytes);
    struct outgoing outgoing = {VERB_BUFFER_IMPORT, &arguments, .memory = own.ipc_handle ? NULL : &memory};
    return buffer_create(client, &made, &outgoing, buffer, error);
}

void *attnd_buffer_data(const attnd_buffer *buffer)
{
    return buffer->data;
}

uint64_t attnd_buffer_size(const attnd_buffer *buffer)
{
    return buffer->bytes;
}

void attnd_buffer_free(attnd_buffer *buffer)
{
    if (buffer)
        proxy_free(&buffer_of(buffer)->proxy);
}

/* Sets the offset, which is 0 unless a stride is negative, and gives the size of a buffer that fits. */
static attnd_status tensor_lay_out(attnd_tensor *given, uint64_t *bytes, attnd_error *error)
{
    attnd_tensor tensor;
    struct reach reach;

    TRY(sized_read("tensor", &tensor, sizeof tensor, given, SIZE_THROUGH(attnd_tensor, data), error));
    TRY(tensor_reach("tensor", &tensor, &reach, error));
    given->offset = ROUND_UP((uint64_t)-reach.begin, TENSOR_ALIGNMENT);
    *bytes = MAX(given->offset + (uint64_t)reach.end, 1);
    return ATTND_OK;
}

attnd_status attnd_tensor_alloc(attnd_client *client, attnd_tensor *tensor, attnd_error *error)
{
    uint64_t bytes;

    TRY(tensor_lay_out(tensor, &bytes, error));
    TRY(attnd_buffer_new(client, bytes, &tensor->buffer, error));
    tensor->data = tensor->buffer->data + tensor->offset;
    return ATTND_OK;
}

attnd_status attnd_tensor_alloc_device(attnd_client *client, attnd_queue *queue, attnd_tensor *tensor,
                                       attnd_error *error)
{
    uint64_t bytes;

    TRY(tensor_lay_out(tensor, &bytes, error));
    TRY(attnd_buffer_new_device(client, queue, bytes, &tensor->buffer, error));
    tensor->data = NULL;
    return ATTND_OK;
}
