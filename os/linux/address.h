/* A socket's address as Linux takes it. */
#pragma once

#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "os/socket.h"

static inline struct sockaddr_un address_to_linux(const struct socket_address *address)
{
    struct sockaddr_un native = {.sun_family = AF_UNIX};

    _Static_assert(sizeof native.sun_path == sizeof address->path, "a path is copied whole");
    memcpy(native.sun_path, address->path, sizeof native.sun_path);
    return native;
}
