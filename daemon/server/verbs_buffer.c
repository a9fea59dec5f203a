#include "daemon/server/verbs.h"

#include "daemon/engine/buffer.h"
#include "os/handle.h"
#include "os/shm.h"
#include "proto/op/error.h"

static void call_set_buffer(struct call *call, struct buffer *buffer)
{
    call_set_made(call, HANDLE_BUFFER, &buffer->object);
    call->results.bytes = buffer->wire.bytes;
}

static struct buffer *call_buffer(const struct call *call)
{
    return CONTAINER_OF(call->made, struct buffer, object);
}

attnd_status verb_buffer_share(struct call *call, attnd_error *error)
{
    struct buffer *buffer;
    uint64_t bytes;

    if (call->fd == OS_NO_HANDLE)
        return error_set(error, ATTND_INVALID,
                         "fd: is missing; send the memfd in this packet, with SCM_RIGHTS");
    TRY(shm_check(call->fd, &bytes, error));
    TRY(buffer_new_host(&call->peer->server->engine->objects, peer_account(call->peer), call->fd, bytes,
                        &buffer, error));
    call_set_buffer(call, buffer);

    /* The mapping holds the file, so this close is not the last and cannot block. */
    os_close(&call->fd);
    return ATTND_OK;
}

static attnd_status run_allocate(struct task *task)
{
    const struct call *call = call_of(task);

    return buffer_allocate(call_buffer(call), &call->worker->prefixes, &task->error);
}

attnd_status verb_buffer_new(struct call *call, attnd_error *error)
{
    struct buffer *buffer;
    struct queue *queue;

    TRY(call_get_queue(call, &queue, error));
    TRY(buffer_new_on_device(&call->peer->server->engine->objects, queue->worker->device,
                             call->peer->user->account, BUFFER_DEVICE, call->arguments.bytes, &buffer,
                             error));
    call_set_buffer(call, buffer);
    return call_post(call, queue->worker, NULL, run_allocate);
}

static attnd_status run_import(struct task *task)
{
    const struct call *call = call_of(task);
    struct import import = {.fd = call->fd, .bytes = call->arguments.bytes};

    memcpy(import.ipc_handle, call->arguments.ipc_handle, sizeof import.ipc_handle);
    return buffer_import(call_buffer(call), &import, &task->error);
}

attnd_status verb_buffer_import(struct call *call, attnd_error *error)
{
    const struct arguments *arguments = &call->arguments;
    struct account *account = call->peer->user->account;
    struct worker *worker;
    struct buffer *buffer;

    if (call->peer->server->is_wddm)
        return error_set(
            error, ATTND_UNSUPPORTED,
            "buffer_import: the daemon cannot use another process's GPU memory on Windows or WSL2; "
            "use direct mode, or host tensors");
    if ((call->fd != OS_NO_HANDLE) == arguments->has_ipc_handle)
        return error_set(error, ATTND_INVALID, "ipc_handle: give either it or a descriptor");
    if (arguments->has_ipc_handle && !atomic_load(&account->is_trusted))
        return error_set(error, ATTND_DENIED,
                         "ipc_handle: its memory can be freed under the daemon, so it takes attnd's "
                         "--user-trusted; export by fd instead");
    if (!arguments->pci_address[0])
        return error_set(error, ATTND_INVALID,
                         "pci_address: is empty; it names the card that holds the memory");
    TRY(engine_find_device(call->peer->server->engine, "pci_address", arguments->pci_address, &worker,
                           error));
    TRY(buffer_new_on_device(&call->peer->server->engine->objects, worker->device, account, BUFFER_IMPORTED,
                             arguments->bytes, &buffer, error));
    call_set_buffer(call, buffer);
    /* HIP may wait 10 s for a handle's exporter to answer. */
    return arguments->has_ipc_handle ? call_spawn(call, run_import, error)
                                     : call_post(call, worker, NULL, run_import);
}
