#include <argp.h>

#include <ctype.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PARSERS 4
#define MAX_OPTIONS 64
#define KEY_HELP 0x2000000

#define HELP_COLUMNS 79
#define HELP_INDENT 29

error_t argp_err_exit_status;

/* A command's parser, then its children. */
struct parsers {
    unsigned count;
    const struct argp *list[MAX_PARSERS];
    void *inputs[MAX_PARSERS];
    struct option long_options[MAX_OPTIONS + 2];
    char short_options[2 * MAX_OPTIONS + 2];
};

void argp_error(const struct argp_state *state, const char *format, ...)
{
    va_list arguments;

    fprintf(stderr, "%s: ", state->argv[0]);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "\nTry `%s --help' for more information.\n", state->argv[0]);
    exit(argp_err_exit_status);
}

static bool has_short_form(const struct argp_option *option)
{
    return option->key < 0x80 && isalpha(option->key);
}

/* Goes on from `column`, and ends the line. */
static void print_wrapped(const char *text, size_t length, int column, int indent)
{
    for (const char *end = text + length; text < end;) {
        const int spaces = (int)strspn(text, " "), word = (int)strcspn(text + spaces, " \n\v");

        if (column > indent && column + spaces + word > HELP_COLUMNS)
            column = printf("\n%*s%.*s", indent, "", word, text + spaces) - 1;
        else
            column += printf("%.*s", spaces + word, text);
        text += spaces + word;
        if (*text == '\n')
            column = printf("%.1s", text++) - 1;
    }
    putchar('\n');
}

static void print_options(const struct argp *argp)
{
    for (const struct argp_option *option = argp->options; option && option->name; option++) {
        int column = has_short_form(option) ? printf("  -%c, ", option->key) : printf("      ");

        column += printf("--%s%s%s  ", option->name, option->arg ? "=" : "", option->arg ? option->arg : "");
        column += printf("%*s", column < HELP_INDENT ? HELP_INDENT - column : 0, "");
        print_wrapped(option->doc, strlen(option->doc), column, HELP_INDENT);
    }
}

static void print_help(const struct argp *argp, const char *name)
{
    const char *form = argp->args_doc ? argp->args_doc : "", *rest = strchr(argp->doc, '\v');

    for (const char *label = "Usage:"; form; label = "  or: ") {
        printf("%s %s [OPTION...] %.*s\n", label, name, (int)strcspn(form, "\n"), form);
        form = strchr(form, '\n') ? strchr(form, '\n') + 1 : NULL;
    }
    print_wrapped(argp->doc, strcspn(argp->doc, "\v"), 0, 0);
    putchar('\n');
    print_options(argp);
    for (const struct argp_child *child = argp->children; child && child->argp; child++) {
        if (child->header)
            printf("\n %s\n", child->header);
        print_options(child->argp);
    }
    if (rest)
        printf("\n%s\n", rest + 1);
}

static void parsers_init(struct parsers *parsers, const struct argp *argp, void *input)
{
    *parsers = (struct parsers){
        .count = 1,
        .list = {argp},
        .inputs = {input, argp->parser ? NULL : input},
        .long_options = {{"help", no_argument, NULL, KEY_HELP}},
        .short_options = ":",
    };
    for (const struct argp_child *child = argp->children; child && child->argp; child++)
        parsers->list[parsers->count++] = child->argp;

    struct option *next = parsers->long_options + 1;
    for (unsigned i = 0; i < parsers->count; i++) {
        for (const struct argp_option *option = parsers->list[i]->options; option && option->name; option++) {
            *next++ = (struct option){option->name, option->arg ? required_argument : no_argument, NULL,
                                      option->key};
            if (has_short_form(option))
                snprintf(strchr(parsers->short_options, '\0'), 3, "%c%s", option->key,
                         option->arg ? ":" : "");
        }
    }
}

/* Offers the key to every parser, and returns whether one knew it. */
static bool parsers_offer(struct parsers *parsers, int key, char *text, struct argp_state *state)
{
    bool is_known = false;

    for (unsigned i = 0; i < parsers->count; i++) {
        state->input = parsers->inputs[i];
        is_known |= parsers->list[i]->parser && parsers->list[i]->parser(key, text, state) == 0;
    }
    return is_known;
}

// NOLINTNEXTLINE(readability-non-const-parameter): as GNU's
error_t argp_parse(const struct argp *argp, int argc, char **argv, unsigned flags, int *end, void *input)
{
    struct parsers parsers;
    struct argp_state state = {.argc = argc, .argv = argv, .child_inputs = parsers.inputs + 1};

    (void)flags, (void)end;
    parsers_init(&parsers, argp, input);
    parsers_offer(&parsers, ARGP_KEY_INIT, NULL, &state);
    for (int key; (key = getopt_long(argc, argv, parsers.short_options, parsers.long_options, NULL)) != -1;) {
        if (key == KEY_HELP) {
            print_help(argp, argv[0]);
            exit(EXIT_SUCCESS);
        }
        if (key == ':')
            argp_error(&state, "option '%s' requires an argument", argv[optind - 1]);
        if (!parsers_offer(&parsers, key, optarg, &state))
            argp_error(&state, "unrecognized option '%s'", argv[optind - 1]);
    }
    state.next = optind;
    if (state.next < argc && !parsers_offer(&parsers, ARGP_KEY_ARGS, NULL, &state))
        argp_error(&state, "Too many arguments");
    parsers_offer(&parsers, ARGP_KEY_SUCCESS, NULL, &state);
    return 0;
}
