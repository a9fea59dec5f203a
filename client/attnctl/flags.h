/* The flags that several commands share, as argp children, and parsers for flags' values. A bad value exits
 * with a message that names its flag. */
#pragma once

#include "client/attnctl/command.h"

/* Keys from here up are the commands' own. */
#define FLAG_FIRST_OWN 0x200

/* --socket; its input is an attnd_options. */
extern const struct argp socket_flags;

/* --socket, --device and --priority; likewise. */
extern const struct argp queue_flags;

struct op_flags {
    attnd_op op; /* the options, and no tensors */
    bool has_layout;
    const char *layout_file; /* whose metadata gave the layout; NULL if --layout did */
};

/* --causal, --window and the op's other options; its input is a struct op_flags. */
extern const struct argp op_flags;

/* Reads `count` integers of at least `low`, with commas between them. */
void flag_integers(struct argp_state *state, const char *flag, const char *text, int64_t low, int64_t *values,
                   size_t count);
int64_t flag_integer(struct argp_state *state, const char *flag, const char *text, int64_t low, int64_t high);
double flag_number(struct argp_state *state, const char *flag, const char *text, double low, double high);

/* The index of `text` in `choices`, such as "bshd|bhsd". */
unsigned flag_choice(struct argp_state *state, const char *flag, const char *text, const char *choices);

/* For CLEANUP(). */
static inline void cleanup_client(attnd_client **client)
{
    attnd_disconnect(*client);
}
