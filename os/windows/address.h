/* A socket's address as Windows takes it. One that starts with \\.\pipe\ names that pipe. Any other, such as
 * a file's path, stands for a pipe that has the user's SID and the address in its name. Any thread. */
#pragma once

#include "os/socket.h"
#include "os/windows/win32.h"

attnd_status address_to_pipe_name(const struct socket_address *address, struct utf16 *name,
                                  attnd_error *error);

/* The name of a mutex that exists while a daemon listens on the pipe. */
struct utf16 address_lock_name(const struct utf16 *pipe_name);
