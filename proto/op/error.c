#include "proto/op/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"

attnd_status(error_set)(attnd_error *error, attnd_status status, const char *format, ...)
{
    char message[sizeof error->message];
    va_list arguments;

    if (!error)
        return status;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error->status = status;
    memcpy(error->message, message, strlen(message) + 1);
    return status;
}

attnd_status(error_from_errno)(attnd_error *error, const char *format, ...)
{
    int number = errno;
    char action[sizeof error->message];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    return error_set(error, number == ENOMEM ? ATTND_NO_MEMORY : ATTND_SYSTEM, "%s: %s", action,
                     strerror(number));
}

attnd_status(error_no_memory)(attnd_error *error)
{
    return error_set(error, ATTND_NO_MEMORY, "out of host memory");
}

const char *status_name(attnd_status status)
{
    static const char *const names[] = {
        [ATTND_OK] = "ok",
        [ATTND_INVALID] = "invalid",
        [ATTND_UNSUPPORTED] = "unsupported",
        [ATTND_PROTOCOL] = "protocol",
        [ATTND_NOT_FOUND] = "not_found",
        [ATTND_EXISTS] = "exists",
        [ATTND_DENIED] = "denied",
        [ATTND_QUOTA] = "quota",
        [ATTND_NO_MEMORY] = "no_memory",
        [ATTND_CANCELLED] = "cancelled",
        [ATTND_DEADLINE] = "deadline",
        [ATTND_DEPENDENCY] = "dependency",
        [ATTND_DEVICE] = "device",
        [ATTND_NO_DAEMON] = "no_daemon",
        [ATTND_INTERRUPTED] = "interrupted",
        [ATTND_LOST] = "lost",
        [ATTND_PENDING] = "pending",
        [ATTND_SYSTEM] = "system",
    };

    return (size_t)status < ARRAY_SIZE(names) ? names[status] : "unknown";
}
