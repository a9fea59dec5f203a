#include "client/attnctl/flags.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/attnctl/timeout.h"
#include "os/clock.h"
#include "os/system.h"

static char *command_name;

void flags_refuse(const char *format, ...)
{
    va_list arguments;

    fprintf(stderr, "%s: ", command_name);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    command_line_suggest_help(command_name);
    exit(EXIT_USAGE);
}

static void read_integers(const struct flag *flag, const char *text, int64_t *values)
{
    const char *at = text;
    unsigned count = 1;

    for (const char *letter = flag->value; *letter; letter++)
        count += *letter == ',';
    for (unsigned i = 0; i < count; i++) {
        char *end;

        errno = 0;
        values[i] = strtoll(at, &end, 10);
        if (errno || end == at || *end != (i + 1 < count ? ',' : '\0')) {
            if (count == 1)
                flags_refuse("--%s takes a whole number, not '%s'", flag->name, text);
            flags_refuse("--%s takes %u whole numbers with commas between them, not '%s'", flag->name, count,
                         text);
        }
        if (values[i] < flag->low)
            flags_refuse("--%s takes nothing below %lld, but has '%s'", flag->name, (long long)flag->low,
                         text);
        if (values[i] > flag->high)
            flags_refuse("--%s takes nothing above %lld, but has '%s'", flag->name, (long long)flag->high,
                         text);
        at = end + 1;
    }
}

static uint64_t read_u64(const struct flag *flag, const char *text)
{
    char *end;

    errno = 0;
    uint64_t value = strtoull(text, &end, strncmp(text, "0x", 2) == 0 ? 16 : 10);
    if (errno || !isdigit((unsigned char)*text) || *end)
        flags_refuse("--%s takes a whole number from 0 to 2^64 - 1, not '%s'", flag->name, text);
    return value;
}

static double read_number(const struct flag *flag, const char *text)
{
    char *end;
    const double value = strtod(text, &end), low = (double)flag->low, high = (double)flag->high;

    if (end == text || *end || !(value >= low && value <= high))
        flags_refuse("--%s takes a number from %g to %g, not '%s'", flag->name, low, high, text);
    return value;
}

static unsigned read_choice(const struct flag *flag, const char *text)
{
    const char *choice = flag->value;

    for (unsigned index = 0; *choice; index++) {
        size_t length = strcspn(choice, "|");

        if (strlen(text) == length && strncmp(text, choice, length) == 0)
            return index;
        choice += length + (choice[length] != '\0');
    }
    flags_refuse("--%s takes %s, not '%s'", flag->name, flag->value, text);
}

void flag_store(const struct flag *flag, const char *text)
{
    int64_t integer;

    switch (flag->type) {
    case FLAG_BOOL:
        *(bool *)flag->to = true;
        break;
    case FLAG_STRING:
        *(const char **)flag->to = text;
        break;
    case FLAG_CHOICE:
        *(unsigned *)flag->to = (unsigned)flag->low + read_choice(flag, text);
        break;
    case FLAG_U32:
        read_integers(flag, text, &integer);
        *(uint32_t *)flag->to = (uint32_t)integer;
        break;
    case FLAG_U64:
        *(uint64_t *)flag->to = read_u64(flag, text);
        break;
    case FLAG_INTEGERS:
        read_integers(flag, text, flag->to);
        break;
    case FLAG_FLOAT:
        *(float *)flag->to = (float)read_number(flag, text);
        break;
    case FLAG_DOUBLE:
        *(double *)flag->to = read_number(flag, text);
        break;
    case FLAG_SECONDS:
        *(uint64_t *)flag->to = (uint64_t)(read_number(flag, text) * NS_PER_S);
        break;
    }
    if (flag->is_given)
        *flag->is_given = true;
}

/* Returns the new end of the table. */
static struct flag *append(struct flag *end, const struct flag *flags)
{
    while (flags && flags->help)
        *end++ = *flags++;
    return end;
}

static struct flag *append_op_flags(struct flag *end, struct op_flags *given, int64_t window[2],
                                    attnd_options *connection)
{
    attnd_op *op = &given->op;
    const struct flag flags[] = {
        {.help = "The op:"},
        {"causal", NULL, "A query sees no key ahead of it", FLAG_BOOL, .to = &op->causal},
        {"align", "bottom-right|top-left",
         "The last query is at the last key (the default), or the first at the first", FLAG_CHOICE,
         .to = &op->align},
        {"q-start", "N", "The first query's position, in place of --align", FLAG_INTEGERS, &op->q_start,
         INT64_MIN, INT64_MAX, .is_given = &op->has_q_start},
        {"k-start", "N", "The first key's position", FLAG_INTEGERS, &op->k_start, INT64_MIN, INT64_MAX,
         .is_given = &op->has_k_start},
        {"layout", "bshd|bhsd", "The axes of q, k, v and out; default: as a file says, else bshd",
         FLAG_CHOICE, &op->layout, .is_given = &given->has_layout},
        {"window", "LEFT,RIGHT", "How far behind and ahead a query sees; -1: no limit", FLAG_INTEGERS, window,
         INT64_MIN, .high = INT64_MAX},
        {"block-q", "N", "The queries in a block of block_mask; default: 128", FLAG_U32, &op->block_q, 1,
         .high = UINT32_MAX},
        {"block-k", "N", "The keys in one; default: 128", FLAG_U32, &op->block_k, 1, .high = UINT32_MAX},
        {"scale", "X", "Default: 1 / sqrt(head dim)", FLAG_FLOAT, &op->scale, -FLT_MAX, FLT_MAX,
         .is_given = &op->has_scale},
        {"softcap", "X", "Scores become X * tanh(score / X)", FLAG_FLOAT, &op->softcap, .high = FLT_MAX},
        {"dropout", "P", "The probability of dropping a score", FLAG_DOUBLE, &op->dropout, .high = 1},
        {"seed", "N", "Dropout's Philox seed", FLAG_U64, .to = &op->seed},
        {"seed-offset", "N", "Dropout's Philox offset", FLAG_U64, .to = &op->seed_offset},
        {"deterministic", NULL, "The backward pass gives the same bits on every run", FLAG_BOOL,
         .to = &op->deterministic},
        {.help = "The daemon:"},
        {"device", "NAME", "cpu, hip:N, cuda:N or a PCI address; default: the least loaded", FLAG_STRING,
         .to = &connection->device},
        {"priority", "bulk|interactive", "Default: bulk", FLAG_CHOICE, .to = &connection->priority},
        {0},
    };

    op->size = sizeof *op;
    return append(end, flags);
}

static void set_window(attnd_op *op, const int64_t window[2])
{
    op->has_window_left = window[0] >= 0;
    op->has_window_right = window[1] >= 0;
    op->window_left = op->has_window_left ? window[0] : 0;
    op->window_right = op->has_window_right ? window[1] : 0;
}

int flags_parse(const struct syntax *syntax, int argc, char **argv)
{
    attnd_options *connection = syntax->connection;
    uint64_t timeout_ns = 15 * NS_PER_S;
    int64_t window[] = {-1, -1};
    const struct flag connection_flags[] = {
        {"socket", "PATH", "Default: $ATTND_SOCKET, else " OS_SOCKET_DEFAULT_PLACE, FLAG_STRING,
         .to = &connection->socket},
        {"timeout", "SECONDS", "Give up on a daemon that is silent for this long; default: 15; 0: never",
         FLAG_SECONDS, &timeout_ns, .high = 1e9},
        {0},
    };
    struct flag flags[FLAGS_MAX] = {0}, *end = append(flags, syntax->flags);

    append(syntax->op ? append_op_flags(end, syntax->op, window, connection) : end, connection_flags);
    command_name = argv[0];

    const int first = command_line_read(syntax, flags, argc, argv);
    if (first < argc && !syntax->arguments)
        flags_refuse("Too many arguments");
    if (syntax->op)
        set_window(&syntax->op->op, window);
    connection->size = sizeof *connection;
    timeout_attach(connection, timeout_ns);
    return first;
}
