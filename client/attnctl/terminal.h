/* The standard streams, and the terminal that may be behind them. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* Makes the streams fit for bytes, UTF-8 and escape sequences. Call it before any of them is used. */
void terminal_prepare(void);

bool terminal_is_behind(FILE *stream);

/* Of the terminal behind standard output; 0 if there is none. */
unsigned terminal_rows(void);
