/* What the chaos tests share. */
#pragma once

/* The number in an environment variable. */
unsigned doom_number(const char *variable, unsigned fallback);

/* Has this process killed after a time that `dice` picks. It is spread over three orders of magnitude, so
 * that some die while connecting and some deep in work. */
void doom_self(unsigned dice);
