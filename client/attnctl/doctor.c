#include "client/attnctl/doctor/check.h"
#include "client/attnctl/flags.h"
#include "proto/op/error.h"

static const char doc[] =
    "Looks for the usual reasons why attnd finds no GPU or cannot be reached, and gives the remedy for "
    "each. It changes nothing, and fails if it finds a problem.\v"
    "Examples:\n"
    "  attnctl doctor\n"
    "  sudo -u attnd attnctl doctor";

static attnd_status doctor_run(int argc, char **argv, attnd_error *error)
{
    struct check check = {.root = ""};
    const struct flag flags[] = {
        {"hip-library", "PATH", "The HIP library that attnd is given", FLAG_STRING, .to = &check.hip_library},
        {"root", "DIR", "Look at /dev and /sys under DIR, such as a container's", FLAG_STRING,
         .to = &check.root},
        {0},
    };

    flags_parse(&(struct syntax){doc, &check.connection, .flags = flags}, argc, argv);
    check_gpus(&check);
    check_variables(&check);
    check_limits(&check);
    check_daemon(&check);
    if (check.problems)
        return error_set(error, ATTND_SYSTEM, "found %u problem%s", check.problems,
                         check.problems > 1 ? "s" : "");
    return ATTND_OK;
}

const struct command doctor_command = {"doctor", "Find out why there is no GPU or no daemon", doctor_run};
