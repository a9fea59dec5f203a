/* Queues, on the client's side. */
#pragma once

#include "client/lib/client.h"

/* Sets the arguments that `hello` and `queue_new` have in common. */
attnd_status queue_describe(struct arguments *arguments, const char *device, attnd_priority priority,
                            attnd_error *error);
