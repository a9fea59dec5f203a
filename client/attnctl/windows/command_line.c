/* Windows lacks GNU's argp, so getopt reads the command line, and the help is laid out here. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/attnctl/flags.h"

#define HELP_COLUMNS 79
#define HELP_INDENT 29

/* The key of a flag's long form is this plus its index. */
#define FIRST_KEY 0x100
#define KEY_HELP (FIRST_KEY + FLAGS_MAX)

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

static void print_flag(const struct flag *flag)
{
    int column = flag->letter ? printf("  -%c, ", flag->letter) : printf("      ");

    column += printf("--%s%s%s  ", flag->name, flag->value ? "=" : "", flag->value ? flag->value : "");
    column += printf("%*s", column < HELP_INDENT ? HELP_INDENT - column : 0, "");
    print_wrapped(flag->help, strlen(flag->help), column, HELP_INDENT);
}

static void print_help(const struct syntax *syntax, const struct flag *flags, const char *name)
{
    const char *form = syntax->arguments ? syntax->arguments : "", *rest = strchr(syntax->doc, '\v');

    for (const char *label = "Usage:"; form; label = "  or: ") {
        printf("%s %s [OPTION...] %.*s\n", label, name, (int)strcspn(form, "\n"), form);
        form = strchr(form, '\n') ? strchr(form, '\n') + 1 : NULL;
    }
    print_wrapped(syntax->doc, strcspn(syntax->doc, "\v"), 0, 0);
    putchar('\n');
    for (; flags->help; flags++) {
        if (flags->name)
            print_flag(flags);
        else
            printf("\n %s\n", flags->help);
    }
    if (rest)
        printf("\n%s\n", rest + 1);
}

static const struct flag *flag_with_key(const struct flag *flags, int key, const char *word)
{
    if (key == ':')
        flags_refuse("option '%s' requires an argument", word);
    for (int i = 0; flags[i].help; i++)
        if (key == FIRST_KEY + i || key == flags[i].letter)
            return &flags[i];
    flags_refuse("unrecognized option '%s'", word);
}

int command_line_read(const struct syntax *syntax, const struct flag *flags, int argc, char **argv)
{
    struct option options[FLAGS_MAX + 1] = {{"help", no_argument, NULL, KEY_HELP}}, *next = options + 1;
    char letters[2 * FLAGS_MAX + 1] = ":";

    for (int i = 0; flags[i].help; i++) {
        if (flags[i].name)
            *next++ = (struct option){flags[i].name, flags[i].value ? required_argument : no_argument, NULL,
                                      FIRST_KEY + i};
        if (flags[i].letter)
            snprintf(strchr(letters, '\0'), 3, "%c%s", flags[i].letter, flags[i].value ? ":" : "");
    }
    for (int key; (key = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (key == KEY_HELP) {
            print_help(syntax, flags, argv[0]);
            exit(EXIT_SUCCESS);
        }
        flag_store(flag_with_key(flags, key, argv[optind - 1]), optarg);
    }
    return optind;
}

void command_line_suggest_help(char *name)
{
    fprintf(stderr, "Try `%s --help' for more information.\n", name);
}
