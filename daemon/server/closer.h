/* Closing a descriptor that a client sent can block for as long as the client likes: a lingering socket, a
 * file on its FUSE mount, or our own end of its connection with such a thing still queued in it. A closer
 * does it on a thread of its own. Each user has its own, so only that user waits, and what is not closed yet
 * counts against that user's `resource`. The main thread calls it.
 *
 * Each new descriptor interrupts the close that is under way. That ends a wait for a socket or a terminal to
 * drain, and leaves only a wait for a file system. */
#pragma once

#include "daemon/account.h"
#include "os/handle.h"

struct closer;

struct closer *closer_new(struct account *account, enum resource resource);

/* Waits briefly for what is left. Returns false, having freed nothing, if something still blocks. NULL is
 * allowed. */
bool closer_free(struct closer *closer);

void closer_close(struct closer *closer, os_handle fd);
