/* The one line of progress that a long command shows, on standard error and only if that is a terminal. */
#pragma once

/* A negative fraction is unknown: the line shows the time instead. Cheap enough to call in a loop. Nothing
 * shows for an activity's first moments, so short ones print nothing. */
void progress_show(const char *activity, double fraction);

/* Call before printing anything else. */
void progress_clear(void);
