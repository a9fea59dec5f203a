#include "os/process.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

os_pid process_id(void)
{
    return getpid();
}

const char *process_name(void)
{
    return program_invocation_short_name;
}

const char *process_variable(const char *name)
{
    return secure_getenv(name);
}

void process_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    pthread_atfork(before, in_parent, in_child);
}

void process_default_variable(const char *name, const char *value)
{
    setenv(name, value, false);
}

uint64_t process_handle_limit(void)
{
    struct rlimit files = {1024, 1024};

    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur;
}

bool process_enable_amx(void)
{
#ifdef SYS_arch_prctl
    const long request_permission = 0x1023, tile_data = 18; /* which older headers lack */

    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return false;
#endif
}
