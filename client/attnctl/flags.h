/* A command's flags, as a table that says where each value goes. A mistake in them exits with EXIT_USAGE and
 * a message that names the flag. */
#pragma once

#include "client/attnctl/command.h"

/* What `to` points at. */
enum flag_type {
    FLAG_BOOL,   /* the flag takes no value */
    FLAG_STRING, /* const char * */
    FLAG_CHOICE, /* an enum: `low`, plus the index of the word among those of `value`, such as "bshd|bhsd" */
    FLAG_U32,    /* uint32_t */
    FLAG_U64,    /* uint64_t, of any value, which may be given in hexadecimal */
    FLAG_INTEGERS, /* an int64_t for each part of `value`, such as "LEFT,RIGHT" */
    FLAG_FLOAT,
    FLAG_DOUBLE,
    FLAG_SECONDS, /* uint64_t, in nanoseconds */
};

struct flag {
    const char *name; /* NULL in a heading, which has only `help` */
    const char *value, *help;
    enum flag_type type;
    void *to;
    long double low, high; /* wide enough for both an int64_t and a double */
    bool *is_given;        /* may be NULL */
    char letter;           /* its short form, or 0 */
};

#define FLAGS_MAX 40

struct op_flags {
    attnd_op op; /* the options, and no tensors */
    bool has_layout;
    const char *layout_file; /* whose metadata gave the layout; NULL if --layout did */
};

struct syntax {
    const char *doc;           /* the flags are listed at its \v */
    attnd_options *connection; /* for --socket and --timeout. It must outlive the clients that it makes. */
    const struct flag *flags;  /* the command's own, up to one with no help; may be NULL */
    struct op_flags *op;       /* for --causal and the op's other options, with --device and --priority */
    const char *arguments;     /* a line for each form; NULL: it takes none */
};

/* Moves the arguments that are no flags to the end of `argv`, and returns the index of the first. */
int flags_parse(const struct syntax *syntax, int argc, char **argv);

_Noreturn void flags_refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For flags.c and each system's command_line.c. */
void flag_store(const struct flag *flag, const char *text);
int command_line_read(const struct syntax *syntax, const struct flag *flags, int argc, char **argv);
void command_line_suggest_help(char *name);
