/* Where a command's results go. A regular file that is named is replaced, all at once or not at all. Anything
 * else is written in place: a pipe, a device, or an open descriptor such as `-` or /dev/fd/3. */
#pragma once

#include <stdio.h>

#include "proto/op/attnd_op.h"

struct output {
    const char *name;  /* for messages */
    FILE *stream;      /* NULL: `target` is to be replaced */
    char target[4096]; /* the path, with its symbolic links followed */
};

enum output_content {
    OUTPUT_TEXT,
    OUTPUT_BINARY, /* which is refused for a terminal */
};

/* Fills a zeroed output, which must be closed even on failure. It changes no file, so call it before the
 * work, and before this process has descriptors of its own for `path` to name. */
attnd_status output_open(struct output *output, const char *path, enum output_content content,
                         attnd_error *error);
void output_close(struct output *output);

/* Whether what is printed would mix with the results, or be lost with the file that they replace. */
bool output_is_stdout(const struct output *output);

/* It need not check the stream for errors. */
typedef attnd_status output_writer(FILE *stream, const void *context, attnd_error *error);

attnd_status output_write(const struct output *output, output_writer *write, const void *context,
                          attnd_error *error);

/* For output.c and its parts in linux/ and windows/. */
attnd_status output_open_stdout(struct output *output, attnd_error *error);
attnd_status output_open_path(struct output *output, const char *path, attnd_error *error);
void output_close_stream(FILE **stream);
