#include "client/attnctl/flags.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/attnctl/timeout.h"
#include "os/clock.h"
#include "os/system.h"

enum {
    FLAG_SOCKET = 0x100,
    FLAG_TIMEOUT,
    FLAG_DEVICE,
    FLAG_PRIORITY,
    FLAG_CAUSAL,
    FLAG_ALIGN,
    FLAG_Q_START,
    FLAG_K_START,
    FLAG_LAYOUT,
    FLAG_WINDOW,
    FLAG_BLOCK_Q,
    FLAG_BLOCK_K,
    FLAG_SCALE,
    FLAG_SOFTCAP,
    FLAG_DROPOUT,
    FLAG_SEED,
    FLAG_SEED_OFFSET,
    FLAG_DETERMINISTIC,
};

void flag_integers(struct argp_state *state, const char *flag, const char *text, int64_t low, int64_t *values,
                   size_t count)
{
    const char *at = text;

    for (size_t i = 0; i < count; i++) {
        char *end;

        errno = 0;
        values[i] = strtoll(at, &end, 10);
        if (errno || end == at || *end != (i + 1 < count ? ',' : '\0')) {
            if (count == 1)
                argp_error(state, "%s takes a whole number, not '%s'", flag, text);
            argp_error(state, "%s takes %zu whole numbers with commas between them, not '%s'", flag, count,
                       text);
        }
        if (values[i] < low)
            argp_error(state, "%s takes nothing below %" PRId64 ", but has '%s'", flag, low, text);
        at = end + 1;
    }
}

int64_t flag_integer(struct argp_state *state, const char *flag, const char *text, int64_t low, int64_t high)
{
    int64_t value;

    flag_integers(state, flag, text, low, &value, 1);
    if (value > high)
        argp_error(state, "%s takes nothing above %" PRId64 ", but has '%s'", flag, high, text);
    return value;
}

static uint64_t flag_unsigned(struct argp_state *state, const char *flag, const char *text)
{
    char *end;

    errno = 0;
    uint64_t value = strtoull(text, &end, strncmp(text, "0x", 2) == 0 ? 16 : 10);
    if (errno || !isdigit((unsigned char)*text) || *end)
        argp_error(state, "%s takes a whole number from 0 to 2^64 - 1, not '%s'", flag, text);
    return value;
}

double flag_number(struct argp_state *state, const char *flag, const char *text, double low, double high)
{
    char *end;
    double value = strtod(text, &end);

    if (end == text || *end || !(value >= low && value <= high))
        argp_error(state, "%s takes a number from %g to %g, not '%s'", flag, low, high, text);
    return value;
}

unsigned flag_choice(struct argp_state *state, const char *flag, const char *text, const char *choices)
{
    const char *choice = choices;

    for (unsigned index = 0; *choice; index++) {
        size_t length = strcspn(choice, "|");

        if (strlen(text) == length && strncmp(text, choice, length) == 0)
            return index;
        choice += length + (choice[length] != '\0');
    }
    argp_error(state, "%s takes %s, not '%s'", flag, choices, text);
    return 0;
}

static error_t parse_connection(int key, char *text, struct argp_state *state)
{
    attnd_options *options = state->input;

    switch (key) {
    case ARGP_KEY_INIT:
        options->size = sizeof *options;
        timeout_attach(options);
        return 0;
    case FLAG_SOCKET:
        options->socket = text;
        return 0;
    case FLAG_TIMEOUT:
        timeout_set((uint64_t)(flag_number(state, "--timeout", text, 0, 1e9) * NS_PER_S));
        return 0;
    case FLAG_DEVICE:
        options->device = text;
        return 0;
    case FLAG_PRIORITY:
        options->priority = flag_choice(state, "--priority", text, "bulk|interactive");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp_option connection_options[] = {
    {"device", FLAG_DEVICE, "NAME", 0, "cpu, hip:N, cuda:N or a PCI address; default: the least loaded", 0},
    {"priority", FLAG_PRIORITY, "bulk|interactive", 0, "Default: bulk", 0},
    {"socket", FLAG_SOCKET, "PATH", 0, "Default: $ATTND_SOCKET, else " OS_SOCKET_DEFAULT_PLACE, 0},
    {"timeout", FLAG_TIMEOUT, "SECONDS", 0,
     "Give up on a daemon that is silent for this long; default: 15; 0: never", 0},
    {0},
};

const struct argp queue_flags = {.options = connection_options, .parser = parse_connection};
const struct argp socket_flags = {.options = connection_options + 2, .parser = parse_connection};

static void parse_window(struct argp_state *state, const char *text, attnd_op *op)
{
    int64_t bounds[2];

    flag_integers(state, "--window", text, INT64_MIN, bounds, 2);
    op->has_window_left = bounds[0] >= 0;
    op->has_window_right = bounds[1] >= 0;
    op->window_left = op->has_window_left ? bounds[0] : 0;
    op->window_right = op->has_window_right ? bounds[1] : 0;
}

static error_t parse_op(int key, char *text, struct argp_state *state)
{
    struct op_flags *flags = state->input;
    attnd_op *op = &flags->op;

    switch (key) {
    case ARGP_KEY_INIT:
        op->size = sizeof *op;
        return 0;
    case FLAG_CAUSAL:
        op->causal = true;
        return 0;
    case FLAG_ALIGN:
        op->align = flag_choice(state, "--align", text, "bottom-right|top-left");
        return 0;
    case FLAG_Q_START:
        op->q_start = flag_integer(state, "--q-start", text, INT64_MIN, INT64_MAX);
        op->has_q_start = true;
        return 0;
    case FLAG_K_START:
        op->k_start = flag_integer(state, "--k-start", text, INT64_MIN, INT64_MAX);
        op->has_k_start = true;
        return 0;
    case FLAG_LAYOUT:
        op->layout = flag_choice(state, "--layout", text, "bshd|bhsd");
        flags->has_layout = true;
        return 0;
    case FLAG_WINDOW:
        parse_window(state, text, op);
        return 0;
    case FLAG_BLOCK_Q:
        op->block_q = (uint32_t)flag_integer(state, "--block-q", text, 1, UINT32_MAX);
        return 0;
    case FLAG_BLOCK_K:
        op->block_k = (uint32_t)flag_integer(state, "--block-k", text, 1, UINT32_MAX);
        return 0;
    case FLAG_SCALE:
        op->scale = (float)flag_number(state, "--scale", text, -FLT_MAX, FLT_MAX);
        op->has_scale = true;
        return 0;
    case FLAG_SOFTCAP:
        op->softcap = (float)flag_number(state, "--softcap", text, 0, FLT_MAX);
        return 0;
    case FLAG_DROPOUT:
        op->dropout = flag_number(state, "--dropout", text, 0, 1);
        return 0;
    case FLAG_SEED:
        op->seed = flag_unsigned(state, "--seed", text);
        return 0;
    case FLAG_SEED_OFFSET:
        op->seed_offset = flag_unsigned(state, "--seed-offset", text);
        return 0;
    case FLAG_DETERMINISTIC:
        op->deterministic = true;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp_option op_options[] = {
    {"causal", FLAG_CAUSAL, NULL, 0, "A query sees no key ahead of it", 0},
    {"align", FLAG_ALIGN, "bottom-right|top-left", 0,
     "The last query is at the last key (the default), or the first at the first", 0},
    {"q-start", FLAG_Q_START, "N", 0, "The first query's position, in place of --align", 0},
    {"k-start", FLAG_K_START, "N", 0, "The first key's position", 0},
    {"layout", FLAG_LAYOUT, "bshd|bhsd", 0, "The axes of q, k, v and out; default: as a file says, else bshd",
     0},
    {"window", FLAG_WINDOW, "LEFT,RIGHT", 0, "How far behind and ahead a query sees; -1: no limit", 0},
    {"block-q", FLAG_BLOCK_Q, "N", 0, "The queries in a block of block_mask; default: 128", 0},
    {"block-k", FLAG_BLOCK_K, "N", 0, "The keys in one; default: 128", 0},
    {"scale", FLAG_SCALE, "X", 0, "Default: 1 / sqrt(head dim)", 0},
    {"softcap", FLAG_SOFTCAP, "X", 0, "Scores become X * tanh(score / X)", 0},
    {"dropout", FLAG_DROPOUT, "P", 0, "The probability of dropping a score", 0},
    {"seed", FLAG_SEED, "N", 0, "Dropout's Philox seed", 0},
    {"seed-offset", FLAG_SEED_OFFSET, "N", 0, "Dropout's Philox offset", 0},
    {"deterministic", FLAG_DETERMINISTIC, NULL, 0, "The backward pass gives the same bits on every run", 0},
    {0},
};

const struct argp op_flags = {.options = op_options, .parser = parse_op};
