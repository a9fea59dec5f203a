/* A socket for a target to listen on, in a folder of its own that goes when the process exits. */
#pragma once

#include "os/listener.h"

struct listener *place_listen(void);
