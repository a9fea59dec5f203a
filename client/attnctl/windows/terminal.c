#include "client/attnctl/terminal.h"

#include <fcntl.h>
#include <io.h>

#include "os/windows/win32.h"

/* The console outlives the program, so its code page is put back. */
static UINT code_page;

static HANDLE handle_of(FILE *stream)
{
    return (HANDLE)_get_osfhandle(_fileno(stream));
}

static void restore_code_page(void)
{
    fflush(NULL);
    SetConsoleOutputCP(code_page);
}

static BOOL WINAPI on_control(DWORD event)
{
    (void)event;
    SetConsoleOutputCP(code_page);
    return FALSE;
}

static void prepare_stream(FILE *stream)
{
    DWORD mode;

    if (GetConsoleMode(handle_of(stream), &mode))
        SetConsoleMode(handle_of(stream), mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
    else
        _setmode(_fileno(stream), _O_BINARY);
}

void terminal_prepare(void)
{
    prepare_stream(stdout);
    prepare_stream(stderr);
    code_page = GetConsoleOutputCP();
    if (code_page && SetConsoleOutputCP(CP_UTF8)) {
        atexit(restore_code_page);
        SetConsoleCtrlHandler(on_control, TRUE);
    }
}

/* Not isatty(), which is also true of NUL. */
bool terminal_is_behind(FILE *stream)
{
    DWORD mode;

    return GetConsoleMode(handle_of(stream), &mode);
}

unsigned terminal_rows(void)
{
    CONSOLE_SCREEN_BUFFER_INFO screen;

    if (!GetConsoleScreenBufferInfo(handle_of(stdout), &screen))
        return 0;
    return (unsigned)(screen.srWindow.Bottom - screen.srWindow.Top + 1);
}
