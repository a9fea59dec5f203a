#include "client/attnctl/doctor/check.h"
#include "client/attnctl/flags.h"
#include "proto/op/error.h"

enum {
    FLAG_HIP_LIBRARY = FLAG_FIRST_OWN,
    FLAG_ROOT,
};

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    struct check *check = state->input;

    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = &check->connection;
        return 0;
    case FLAG_HIP_LIBRARY:
        check->hip_library = text;
        return 0;
    case FLAG_ROOT:
        check->root = text;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp flags = {
    .options =
        (const struct argp_option[]){
            {"hip-library", FLAG_HIP_LIBRARY, "PATH", 0, "The HIP library that attnd is given", 0},
            {"root", FLAG_ROOT, "DIR", 0, "Look at /dev and /sys under DIR, such as a container's", 0},
            {0},
        },
    .parser = parse_flag,
    .doc =
        "Looks for the usual reasons why attnd finds no GPU or cannot be reached, and gives the remedy for "
        "each. It changes nothing, and fails if it finds a problem.\v"
        "Examples:\n"
        "  attnctl doctor\n"
        "  sudo -u attnd attnctl doctor",
    .children = (const struct argp_child[]){{&socket_flags, 0, NULL, 0}, {0}},
};

static attnd_status doctor_run(int argc, char **argv, attnd_error *error)
{
    struct check check = {.root = ""};

    argp_parse(&flags, argc, argv, 0, NULL, &check);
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
