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
    const struct buffer *buffer = proxy->object;

    if (buffer->wire.kind != BUFFER_HOST)
        return ATTND_OK;
    return proxy_recreate(proxy, &(struct outgoing){VERB_BUFFER_SHARE, .memory = &buffer->shm}, NULL, error);
}

static void buffer_release(void *object)
{
    struct buffer *buffer = object;

    if (buffer->wire.data)
        shm_unmap(buffer->wire.data, buffer->wire.bytes);
    os_close(&buffer->shm);
}

/* A host buffer takes the outgoing memory, whatever the result, and maps it. */
static attnd_status buffer_create(attnd_client *client, enum buffer_kind kind, uint64_t bytes,
                                  struct outgoing *outgoing, attnd_buffer **buffer, attnd_error *error)
{
    AUTO_CLOSE os_handle shm = kind == BUFFER_HOST ? *outgoing->memory : OS_NO_HANDLE;
    AUTO_FREE struct buffer *made = malloc(sizeof *made);

    if (!made)
        return error_no_memory(error);
    *made = (struct buffer){
        .wire = {.bytes = bytes, .kind = kind},
        .proxy = {made, &made->wire.id, buffer_restore, .release = buffer_release},
    };
    if (kind == BUFFER_HOST)
        TRY(shm_map(shm, bytes, &made->wire.data, error));
    made->shm = os_take(&shm);

    const attnd_status status = proxy_create(client, &made->proxy, outgoing, NULL, NULL, error);
    if (status == ATTND_OK)
        *buffer = &TAKE(made)->wire;
    else
        buffer_release(made);
    return status;
}

attnd_status attnd_buffer_new(attnd_client *client, uint64_t bytes, attnd_buffer **buffer, attnd_error *error)
{
    os_handle shm;

    TRY(shm_new(bytes, &shm, error));
    return buffer_create(client, BUFFER_HOST, bytes, &(struct outgoing){VERB_BUFFER_SHARE, .memory = &shm},
                         buffer, error);
}

attnd_status attnd_buffer_from_memfd(attnd_client *client, int fd, attnd_buffer **buffer, attnd_error *error)
{
    os_handle given, own;
    uint64_t bytes;

    TRY(os_handle_of_fd(fd, &given, error));
    TRY(shm_check(given, &bytes, error));
    TRY(os_duplicate(given, &own, error));
    return buffer_create(client, BUFFER_HOST, bytes, &(struct outgoing){VERB_BUFFER_SHARE, .memory = &own},
                         buffer, error);
}

attnd_status attnd_buffer_new_device(attnd_client *client, attnd_queue *queue, uint64_t bytes,
                                     attnd_buffer **buffer, attnd_error *error)
{
    struct outgoing outgoing = {VERB_BUFFER_NEW, {.bytes = bytes}, .queue = queue_proxy(queue)};

    return buffer_create(client, BUFFER_DEVICE, bytes, &outgoing, buffer, error);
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

    struct outgoing outgoing = {VERB_BUFFER_IMPORT, arguments, .memory = own.ipc_handle ? NULL : &memory};
    return buffer_create(client, BUFFER_IMPORTED, own.bytes, &outgoing, buffer, error);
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
