/* Makes fork() safe at any moment. No client is being changed while the process is copied, and the child
 * closes its copy of each socket, so that the daemon notices when the parent dies. Any thread, without a
 * client's lock. */
#pragma once

#include "client/lib/client.h"

void fork_track(attnd_client *client);
void fork_untrack(attnd_client *client);
