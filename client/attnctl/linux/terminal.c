#include "client/attnctl/terminal.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* If one were closed, a file or the socket would take its number, and be printed to. */
static void reserve_standard_descriptors(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            exit(EXIT_FAILURE);
}

void terminal_prepare(void)
{
    reserve_standard_descriptors();
    signal(SIGXFSZ, SIG_IGN); /* the write then fails, and is reported */
}

bool terminal_is_behind(FILE *stream)
{
    return isatty(fileno(stream));
}

unsigned terminal_rows(void)
{
    struct winsize screen;

    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) == 0 ? screen.ws_row : 0;
}
