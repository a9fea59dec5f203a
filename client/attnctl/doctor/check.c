#include "client/attnctl/doctor/check.h"

#include <stdarg.h>
#include <stdio.h>

static void print_line(const char *label, const char *format, va_list arguments)
{
    printf("%-9s", label);
    vprintf(format, arguments);
    putchar('\n');
}

void check_report(struct check *check, enum severity severity, const char *format, ...)
{
    static const char *const labels[] = {[FINE] = "ok", [WARNING] = "warning", [PROBLEM] = "PROBLEM"};
    va_list arguments;

    check->problems += severity == PROBLEM;
    va_start(arguments, format);
    print_line(labels[severity], format, arguments);
    va_end(arguments);
}

void check_advise(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    print_line("", format, arguments);
    va_end(arguments);
}
