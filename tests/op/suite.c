#include "tests/op/suite.h"

#include <stdlib.h>
#include <string.h>

/* It only has to end a hang: a GPU compiles each kernel when it is first used. CK_TIMEOUT_MULTIPLIER raises
 * it for an emulator. */
#define TIMEOUT_S 600

#define EXIT_SKIPPED 77

struct rig rig;

static void set_up(void)
{
    rig_open(&rig, 1);
}

static void tear_down(void)
{
    rig_close(&rig);
}

TCase *suite_add_group(Suite *suite, const char *name)
{
    TCase *group = tcase_create(name);

    tcase_add_checked_fixture(group, set_up, tear_down);
    tcase_set_timeout(group, TIMEOUT_S);
    suite_add_tcase(suite, group);
    return group;
}

/* A daemon that was held to an instruction set which this CPU lacks runs another, so the test would be idle.
 */
static bool lacks_wanted_isa(void)
{
    const char *wanted = getenv("ATTND_CPU_ISA");
    attnd_device device = {.size = sizeof device};
    attnd_client *client;

    if (!wanted || attnd_connect(NULL, &client, NULL) != ATTND_OK)
        return false;

    bool lacks =
        attnd_queue_device(client, NULL, &device, NULL) == ATTND_OK && strcmp(device.arch, wanted) != 0;
    attnd_disconnect(client);
    return lacks;
}

int main(void)
{
    if (lacks_wanted_isa())
        return EXIT_SKIPPED;

    Suite *suite = suite_create("op");

    suite_add_property(suite);
    if (!getenv("ATTND_TEST_SEED") || getenv("ATTND_TEST_CASES")) {
        suite_add_numbers(suite);
        suite_add_edges(suite);
        suite_add_degenerate(suite);
        suite_add_tables(suite);
        suite_add_dropout(suite);
        suite_add_merge(suite);
        suite_add_cache(suite);
        suite_add_quantized(suite);
        suite_add_large(suite);
    }

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);

    bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
