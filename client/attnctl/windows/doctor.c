/* Windows has no files that describe its GPUs, so the doctor opens each as the daemon would. */
#include "client/attnctl/doctor/check.h"
#include "driver/card.h"

const char check_log_place[] = "what attnd has printed";

static void check_card(struct check *check, unsigned ordinal)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct card card;

    if (card_open(&card, &hip_runtime, check->hip_library, ordinal, false, &error) != ATTND_OK) {
        check_report(check, WARNING, "hip:%u: %s", ordinal, error.message);
        return;
    }
    check_report(check, FINE, "hip:%u is %s%s", ordinal, card.chip.arch,
                 card.chip.integrated ? ", integrated" : "");
    check->usable_gpus++;
    card_close(&card);
}

void check_gpus(struct check *check)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct driver driver;
    unsigned count;

    if (*check->root) {
        check_report(check, PROBLEM, "--root: Windows has no /dev or /sys to look at");
        return;
    }
    if (driver_open(&driver, &hip_runtime, check->hip_library, &count, &error) != ATTND_OK) {
        check_report(check, check->hip_library || driver.init ? PROBLEM : WARNING, "%s", error.message);
        return;
    }
    check_report(check, FINE, "%s", driver.release);
    for (unsigned ordinal = 0; ordinal < count; ordinal++)
        check_card(check, ordinal);
    if (check->usable_gpus == 0)
        check_report(check, PROBLEM, "no AMD GPU here is supported");
}

/* Nothing is pinned. */
void check_limits(struct check *check)
{
    (void)check;
}

/* A pipe has no permissions to look at beforehand. A refusal shows when the doctor connects. */
bool check_socket_access(struct check *check, const char *path)
{
    (void)check, (void)path;
    return true;
}
