/* What the chaos tests share. */
#pragma once

/* The number in an environment variable. */
unsigned chaos_setting(const char *variable, unsigned fallback);

/* Has this process killed after a time that `draw` picks. It is spread over three orders of magnitude, so
 * that some die while connecting and some deep in work. */
void chaos_kill_self_later(unsigned draw);
