#include "daemon/config.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdio.h>
#include <string.h>

#include "proto/op/error.h"

struct reading {
    FILE *file;
    struct policy *policy;
    int line;
    attnd_error error; /* of that line, after which nothing more is read */
};

/* Reads up to LF, CR LF or CR. It leaves out the indentation, which inih would take for a continued value. */
static attnd_status read_text(FILE *file, char *line, int capacity, attnd_error *error)
{
    int length = 0, byte;

    while ((byte = getc(file)) != EOF && byte != '\n' && byte != '\r') {
        if (byte == '\0')
            return error_set(error, ATTND_INVALID, "has a NUL byte, as UTF-16 does; save the file as UTF-8");
        if (length == capacity - 2)
            return error_set(error, ATTND_INVALID, "a line must be text of at most %d bytes", capacity - 2);
        if (length > 0 || !isspace(byte))
            line[length++] = (char)byte;
    }
    line[length] = '\0';
    if (byte == '\r' && (byte = getc(file)) != '\n')
        ungetc(byte, file);
    return ferror(file) ? error_from_errno(error, "cannot read it") : ATTND_OK;
}

/* inih drops whatever follows a section's name. */
static attnd_status check_section(const char *line, attnd_error *error)
{
    const char *start = line + strcspn(line, "[;#"), *end = *start == '[' ? strchr(start, ']') : NULL;

    if (end && !strchr(";#", end[1 + strspn(end + 1, " \t")]))
        return error_set(error, ATTND_INVALID, "a [SECTION] must have its line to itself");
    return ATTND_OK;
}

static char *read_line(char *line, int capacity, void *context)
{
    struct reading *reading = context;

    if (reading->error.status != ATTND_OK || feof(reading->file))
        return NULL;
    reading->line++;
    if (read_text(reading->file, line, capacity, &reading->error) != ATTND_OK)
        return NULL;
    return check_section(line, &reading->error) == ATTND_OK ? line : NULL;
}

static int take_setting(void *context, const char *section, const char *key, const char *value)
{
    struct reading *reading = context;

    if (!*section)
        error_set(&reading->error, ATTND_INVALID, "%s: must follow [total], [user], [user NAME] or [cache]",
                  key);
    else
        policy_set(reading->policy, section, key, value ? value : "", &reading->error);
    return true;
}

attnd_status config_read(const char *path, bool must_exist, struct policy *policy, attnd_error *error)
{
    struct reading reading = {fopen(path, "re"), policy, .error = ATTND_ERROR_INIT};

    if (!reading.file)
        return errno == ENOENT && !must_exist ? ATTND_OK : error_from_errno(error, "cannot read %s", path);

    int malformed_line = ini_parse_stream(read_line, &reading, take_setting, &reading);
    fclose(reading.file);
    if (malformed_line < 0)
        return error_no_memory(error);
    if (malformed_line > 0)
        return error_set(error, ATTND_INVALID, "%s:%d: is neither [SECTION] nor KEY = VALUE", path,
                         malformed_line);
    if (reading.error.status != ATTND_OK)
        return error_set(error, reading.error.status, "%s:%d: %s", path, reading.line, reading.error.message);
    return ATTND_OK;
}
