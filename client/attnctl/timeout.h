/* Gives up on a daemon that does not answer. An op may take any time, so a call that waits asks on a second
 * connection whether the daemon still answers. */
#pragma once

#include "client/attnd.h"

/* Makes the calls of clients with these options give up, or with a limit of 0 never. `options` must outlive
 * them. */
void timeout_attach(attnd_options *options, uint64_t limit_ns);

/* While a call waits, the progress line shows this, unless it is NULL. */
void timeout_set_activity(const char *activity);
