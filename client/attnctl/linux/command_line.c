/* GNU's argp reads the command line, and answers --help and --usage. */
#include <argp.h>

#include "client/attnctl/flags.h"

/* The key of a flag that has no letter is this plus its index. */
#define FIRST_KEY 0x100

static int key_of(const struct flag *flags, int index)
{
    return flags[index].letter ? flags[index].letter : FIRST_KEY + index;
}

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    const struct flag *flags = state->input;

    for (int i = 0; flags[i].help; i++) {
        if (key_of(flags, i) == key) {
            flag_store(&flags[i], text);
            return 0;
        }
    }
    return ARGP_ERR_UNKNOWN;
}

int command_line_read(const struct syntax *syntax, const struct flag *flags, int argc, char **argv)
{
    struct argp_option options[FLAGS_MAX] = {0};
    const struct argp argp = {options, parse_flag, syntax->arguments, .doc = syntax->doc};
    int first;

    for (int i = 0; flags[i].help; i++)
        options[i] = (struct argp_option){flags[i].name, flags[i].name ? key_of(flags, i) : 0, flags[i].value,
                                          .doc = flags[i].help};
    argp_err_exit_status = EXIT_USAGE;
    argp_parse(&argp, argc, argv, 0, &first, (void *)flags);
    return first;
}

void command_line_suggest_help(char *name)
{
    argp_help(&(struct argp){0}, stderr, ARGP_HELP_SEE, name);
}
