#include "tests/service/witnesses.h"

#include <sys/mman.h>

#include "tests/support/harness.h"

struct witnesses *witnesses;

void witnesses_await_progress(void)
{
    for (unsigned i = 0; i < WITNESSES; i++) {
        unsigned before = atomic_load(&witnesses->verified[i]);

        ASSERT_EVENTUALLY(atomic_load(&witnesses->verified[i]) != before);
    }
}

void witnesses_start(void (*witness)(unsigned index, bool expects_restarts), bool expects_restarts)
{
    witnesses = mmap(NULL, sizeof *witnesses, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(witnesses, MAP_FAILED);
    for (unsigned i = 0; i < WITNESSES; i++) {
        pid_t pid = process_fork((uid_t)-1);

        if (pid == 0) {
            witness(i, expects_restarts);
            _exit(EXIT_SUCCESS);
        }
        witnesses->pids[i] = pid;
    }
    witnesses_await_progress();
}

unsigned witnesses_finish(void)
{
    unsigned verified = 0;

    witnesses_await_progress();
    atomic_store(&witnesses->may_leave, true);
    for (unsigned i = 0; i < WITNESSES; i++) {
        process_join(witnesses->pids[i]);
        verified += witnesses->verified[i];
    }
    return verified;
}
