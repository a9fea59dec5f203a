/* The system's users. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A number, since reports and settings name a user by it. It is the uid on Linux, and the last part of the
 * SID on Windows. */
typedef uint32_t os_user;

#define OS_NO_USER UINT32_MAX

/* Whether it is the administrator, or the one that this process runs as. Any thread. */
bool os_user_is_privileged(os_user user);

/* OS_NO_USER if there is none of that name. One thread at a time. */
os_user os_user_named(const char *name);
