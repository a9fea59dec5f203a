/* What attnctl uses of GNU's argp, which Windows lacks. A parser's children have no children, and options
 * have no flags. */
#pragma once

#define ARGP_ERR_UNKNOWN 7

enum {
    ARGP_KEY_INIT = 0x1000003,
    ARGP_KEY_SUCCESS = 0x1000004,
    ARGP_KEY_ARGS = 0x1000006,
};

typedef int error_t;

struct argp_option {
    const char *name;
    int key; /* a letter is also its short form */
    const char *arg;
    int flags;
    const char *doc;
    int group;
};

struct argp_state {
    int argc;
    char **argv;
    int next; /* the first argument that is not an option, once all options are parsed */
    void *input;
    void **child_inputs;
};

struct argp_child {
    const struct argp *argp;
    int flags;
    const char *header;
    int group;
};

struct argp {
    const struct argp_option *options;
    error_t (*parser)(int key, char *text,
                      struct argp_state *state); /* NULL: the first child has the input */
    const char *args_doc;                        /* a line for each form */
    const char *doc;                             /* the options are listed at its \v */
    const struct argp_child *children;
};

extern error_t argp_err_exit_status;

/* Exits after --help, and after a mistake. */
error_t argp_parse(const struct argp *argp, int argc, char **argv, unsigned flags, int *end, void *input);

_Noreturn void argp_error(const struct argp_state *state, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
