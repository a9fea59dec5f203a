#include "kernels/cpu/team.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "os/clock.h"
#include "os/futex.h"
#include "os/thread.h"

/* Long enough to span the gap between two passes, or two requests of a client that does not pause. */
#define SPIN_NS (200 * NS_PER_US)

/* How long a thread that has run out of work stays awake while others finish theirs. In a virtual machine,
 * waking it for the next call can take as long. */
#define LINGER_NS NS_PER_MS

/* In `inside`, above the count: helpers may still join the call. */
#define OPEN (1U << 31)

/* A number that threads wait on. Changing it costs a system call only if one of them has gone to sleep. */
struct wait_word {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
    char rest_of_cache_line[56];
};

struct helper {
    struct team *team;
    pthread_t thread;
};

struct team {
    struct wait_word calls;  /* how many there have been */
    struct wait_word inside; /* how many helpers are in this one */
    team_function *function;
    void *context;
    _Atomic bool ending;
    unsigned wanted, started;
    struct helper helpers[];
};

/* Returns the first value that is not `old`. It never yields: that would hand a busy neighbour the core for
 * milliseconds, where a sleeper gets it back as soon as it is woken. */
static uint32_t wait_word_wait(struct wait_word *word, uint32_t old, uint64_t spin_ns)
{
    uint64_t sleep_at = clock_ns() + spin_ns;
    uint32_t value;

    while ((value = atomic_load(&word->value)) == old) {
        if (clock_ns() < sleep_at) {
            clock_relax();
            continue;
        }
        atomic_fetch_add(&word->sleepers, 1);
        futex_wait(&word->value, old);
        atomic_fetch_sub(&word->sleepers, 1);
    }
    return value;
}

static void wait_word_wake(struct wait_word *word)
{
    if (atomic_load(&word->sleepers) > 0)
        futex_wake_all(&word->value);
}

static bool team_join(struct team *team)
{
    uint32_t inside = atomic_load(&team->inside.value);

    while (inside & OPEN)
        if (atomic_compare_exchange_weak(&team->inside.value, &inside, inside + 1))
            return true;
    return false;
}

static uint32_t helper_wait(struct team *team, uint32_t calls)
{
    uint64_t until = clock_ns() + LINGER_NS;

    while (atomic_load(&team->calls.value) == calls && atomic_load(&team->inside.value) != 0 &&
           clock_ns() < until)
        clock_relax();
    return wait_word_wait(&team->calls, calls, SPIN_NS);
}

static void *helper_main(void *argument)
{
    struct helper *helper = argument;
    struct team *team = helper->team;

    pthread_setname_np(pthread_self(), "attnd-cpu");
    for (uint32_t calls = 0; !atomic_load(&team->ending); calls = helper_wait(team, calls)) {
        if (!team_join(team))
            continue;
        team->function(team->context, (unsigned)(helper - team->helpers) + 1);
        if (atomic_fetch_sub(&team->inside.value, 1) == 1)
            wait_word_wake(&team->inside);
    }
    return NULL;
}

/* If the system refuses a thread, the call is only slower, and the next one asks again. */
static void team_start_helpers(struct team *team)
{
    for (; team->started < team->wanted; team->started++) {
        struct helper *helper = &team->helpers[team->started];

        helper->team = team;
        if (pthread_create(&helper->thread, NULL, helper_main, helper) != 0)
            return;
    }
}

static void team_call_helpers(struct team *team)
{
    atomic_fetch_add(&team->calls.value, 1);
    wait_word_wake(&team->calls);
}

void team_run(struct team *team, team_function *function, void *context)
{
    team->function = function;
    team->context = context;
    atomic_store(&team->inside.value, OPEN);
    team_call_helpers(team);
    team_start_helpers(team);
    function(context, 0);
    for (uint32_t inside = atomic_fetch_sub(&team->inside.value, OPEN) - OPEN; inside > 0;)
        inside = wait_word_wait(&team->inside, inside, LINGER_NS);
}

struct team *team_new(unsigned threads)
{
    struct team *team = calloc(1, sizeof(*team) + (threads - 1) * sizeof(struct helper));

    if (team)
        team->wanted = threads - 1;
    return team;
}

void team_free(struct team *team)
{
    if (!team)
        return;
    atomic_store(&team->ending, true);
    team_call_helpers(team);
    for (unsigned i = 0; i < team->started; i++)
        pthread_join(team->helpers[i].thread, NULL);
    free(team);
}
