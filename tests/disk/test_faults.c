/* Each allocation of a daemon with a disk tier fails in turn. $ATTND must be the one built with faults.c. */
#include <stdio.h>

#include "tests/disk/place.h"
#include "tests/disk/prompt.h"
#include "tests/service/faults.h"

static struct place place;
static struct faults *faults;

static const struct prompt stored = {.model = 1, .blocks = 2}, longer = {.model = 1, .blocks = 4};

/* Returns whether the fault was reached. It fails at most the one call, and leaks nothing. */
static bool survive_fault(int number)
{
    attnd_error failure = ATTND_ERROR_INIT;
    attnd_client *client = daemon_connect(&place.supervisor.daemon);
    int64_t found;

    ASSERT_OK(attnd_cache_drop(client, NULL, &error));
    prompt_complete(client, &stored);
    place_await_saves(client);
    ASSERT_EVENTUALLY(status_number(client, "prefixes.0.device_tokens") == 0);

    atomic_store(&faults->fail_in, number);

    const attnd_status status = prompt_compute(client, &longer, false, &found, &failure);
    const bool was_reached = atomic_exchange(&faults->fail_in, 0) <= 0;
    if (status != ATTND_OK && !(was_reached && (status == ATTND_NO_MEMORY || status == ATTND_INTERRUPTED)))
        ck_abort_msg("fault %d: %s: %s", number, attnd_status_name(status), failure.message);
    ck_assert_int_ge(prompt_complete(client, &longer), stored.blocks);
    attnd_disconnect(client);
    return was_reached;
}

START_TEST(each_allocation_fails_in_turn)
{
    int number = 1;

    place_open(&place);
    faults = faults_open(place.supervisor.daemon.folder);
    place_spawn(&place, ARGUMENTS("--cache-device-bytes=0", "--cache-host-bytes=0"));
    while (survive_fault(number))
        number++;
    ck_assert_int_gt(number, 20);
    printf("%d allocations failed in turn\n", number - 1);
    fflush(stdout);
    place_finish(&place);
}
END_TEST

int main(void)
{
    return harness_run("disk faults", (const TTest *[]){each_allocation_fails_in_turn, NULL});
}
