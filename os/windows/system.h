/* Windows' side of os/system.h. */
#pragma once

typedef struct pipe *os_socket;

#define OS_NO_SOCKET ((os_socket)0)

#define OS_SOCKET_PATH_BYTES 256
#define OS_SOCKET_DEFAULT_PLACE "this user's own pipe"
#define OS_SOCKET_DEFAULT_MODE 0600

#define OS_SHARES_BY_DESCRIPTOR 0

#define OS_PATH_SEPARATORS "/\\:"

/* A DLL exports only what its .def file lists, so nothing needs hiding. */
#define OS_ASM_BEGIN_CONSTANTS ".section .rdata, \"dr\"\n"
#define OS_ASM_END_CONSTANTS ".text\n"
#define OS_ASM_HIDE(symbol) ""
