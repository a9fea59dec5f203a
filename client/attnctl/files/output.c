#include "client/attnctl/files/output.h"

#include <string.h>

#include "base/cleanup.h"
#include "client/attnctl/terminal.h"
#include "proto/op/error.h"

attnd_status output_open(struct output *output, const char *path, enum output_content content,
                         attnd_error *error)
{
    const bool is_dash = strcmp(path, "-") == 0;

    output->name = is_dash ? "standard output" : path;
    TRY(is_dash ? output_open_stdout(output, error) : output_open_path(output, path, error));
    if (content == OUTPUT_BINARY && output->stream && terminal_is_behind(output->stream))
        return error_set(error, ATTND_INVALID,
                         "%s is a terminal, and the results are binary; redirect it, or name a file with -o",
                         output->name);
    return ATTND_OK;
}

void output_close_stream(FILE **stream)
{
    if (*stream)
        fclose(TAKE(*stream));
}

void output_close(struct output *output)
{
    output_close_stream(&output->stream);
}
