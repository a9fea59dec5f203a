/* A child says that it is ready, and the parent that all may go, by closing its end of a pipe. One that dies
 * does the same, so nobody waits for ever. */
#include "client/attnctl/clients.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/op/error.h"

static int ready[2], go[2];
static atomic_bool *is_abandoned;

void *clients_memory_new(size_t bytes)
{
    void *memory =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    return memory == MAP_FAILED ? NULL : memory;
}

void clients_memory_free(void *memory, size_t bytes)
{
    munmap(memory, bytes);
}

static void await_hangup(int fd)
{
    char byte;

    while (read(fd, &byte, 1) > 0)
        continue;
}

bool clients_await_others(bool is_ready)
{
    if (!is_ready)
        *is_abandoned = true;
    close(ready[1]);
    await_hangup(go[0]);
    return !*is_abandoned;
}

attnd_status clients_start(unsigned count, client_main *run, void *context, attnd_error *error)
{
    attnd_status status = ATTND_OK;

    is_abandoned = clients_memory_new(sizeof *is_abandoned);
    if (!is_abandoned || pipe2(ready, O_CLOEXEC) != 0 || pipe2(go, O_CLOEXEC) != 0)
        return error_from_errno(error, "cannot start the clients");
    for (unsigned i = 0; i < count && !*is_abandoned; i++) {
        pid_t child = fork();

        if (child < 0) {
            status = error_from_errno(error, "cannot start client %u", i + 1);
            *is_abandoned = true;
        } else if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            close(go[1]);
            run(context, i);
            _exit(EXIT_SUCCESS);
        }
    }
    close(ready[1]);
    await_hangup(ready[0]);
    close(ready[0]);
    close(go[0]);
    close(go[1]);
    clients_memory_free(is_abandoned, sizeof *is_abandoned);
    return status;
}

bool clients_have_ended(void)
{
    pid_t child;

    while ((child = waitpid(-1, NULL, WNOHANG)) > 0)
        continue;
    return child < 0;
}
