/* What every user of the Win32 API needs: its handles, its errors and its UTF-16. Any thread. */
#pragma once

#include <windows.h>

#include "os/handle.h"
#include "proto/op/error.h"

/* Windows promises that a handle has only 32 significant bits. */
static inline HANDLE handle_to_win32(os_handle handle)
{
    return LongToHandle(handle);
}

static inline os_handle handle_from_win32(HANDLE handle)
{
    return handle ? HandleToLong(handle) : OS_NO_HANDLE;
}

#define AUTO_CLOSE_WIN32 CLEANUP(win32_close)

/* Leaves NULL. It does nothing for NULL and INVALID_HANDLE_VALUE. */
void win32_close(HANDLE *handle);

/* Strings are UTF-8 everywhere else. These last until the end of the caller's statement, unless stored. */
#define WIN32_TEXT_LENGTH 2048

struct utf16 {
    wchar_t string[WIN32_TEXT_LENGTH];
};

struct utf8 {
    char string[3 * WIN32_TEXT_LENGTH];
};

/* What is too long becomes empty, and so names no file. */
struct utf16 win32_utf16(const char *text);
struct utf8 win32_utf8(const wchar_t *text);

struct utf8 win32_error_text(DWORD code);

/* As error_from_errno(), with GetLastError(). It never returns ATTND_OK. */
attnd_status error_from_win32(attnd_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#ifdef __clang_analyzer__
#define error_from_win32(...) ((error_from_win32)(__VA_ARGS__), ATTND_SYSTEM)
#endif

/* Rounds up. CLOCK_NEVER becomes INFINITE. */
DWORD win32_milliseconds(uint64_t ns);
