#include "os/windows/win32.h"

#include <stdio.h>

#include "base/macros.h"
#include "os/clock.h"

void win32_close(HANDLE *handle)
{
    if (*handle && *handle != INVALID_HANDLE_VALUE)
        CloseHandle(*handle);
    *handle = NULL;
}

struct utf16 win32_utf16(const char *text)
{
    struct utf16 wide;

    if (!MultiByteToWideChar(CP_UTF8, 0, text, -1, wide.string, ARRAY_SIZE(wide.string)))
        wide.string[0] = L'\0';
    return wide;
}

struct utf8 win32_utf8(const wchar_t *text)
{
    struct utf8 narrow;

    if (!WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow.string, sizeof narrow.string, NULL, NULL))
        narrow.string[0] = '\0';
    return narrow;
}

struct utf8 win32_error_text(DWORD code)
{
    const DWORD flags =
        FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    wchar_t message[256];
    DWORD length = FormatMessageW(flags, NULL, code, 0, message, ARRAY_SIZE(message), NULL);

    while (length > 0 && wcschr(L". ", message[length - 1]))
        length--;
    message[length] = L'\0';

    struct utf8 text = win32_utf8(message);
    snprintf(strchr(text.string, '\0'), sizeof " (error 4294967295)", " (error %lu)", code);
    return text;
}

attnd_status(error_from_win32)(attnd_error *error, const char *format, ...)
{
    const DWORD code = GetLastError();
    const bool lacks_memory =
        code == ERROR_NOT_ENOUGH_MEMORY || code == ERROR_OUTOFMEMORY || code == ERROR_COMMITMENT_LIMIT;
    char action[sizeof error->message];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    return error_set(error, lacks_memory ? ATTND_NO_MEMORY : ATTND_SYSTEM, "%s: %s", action,
                     win32_error_text(code).string);
}

DWORD win32_milliseconds(uint64_t ns)
{
    return ns == CLOCK_NEVER ? INFINITE : (DWORD)MIN(ns / NS_PER_MS + (ns % NS_PER_MS != 0), INFINITE - 1);
}
