#include "tests/service/chaos.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/clock.h"

unsigned chaos_setting(const char *variable, unsigned fallback)
{
    const char *text = getenv(variable);

    return text ? (unsigned)strtoul(text, NULL, 10) : fallback;
}

void chaos_kill_self_later(unsigned draw)
{
    struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    uint64_t life_ns = (uint64_t)(draw % 1000 + 1000) * 16 << draw / 1000 % 11;
    timer_t timer;

    if (timer_create(CLOCK_MONOTONIC, &death, &timer) < 0 ||
        timer_settime(timer, 0, &(struct itimerspec){.it_value = clock_timespec(life_ns)}, NULL) < 0)
        _exit(EXIT_FAILURE);
}
