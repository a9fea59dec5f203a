/* Linux's side of os/system.h. */
#pragma once

typedef int os_socket;

#define OS_NO_SOCKET (-1)

#define OS_SOCKET_PATH_BYTES 108
#define OS_SOCKET_DEFAULT_PLACE "attnd/attnd.sock under $XDG_RUNTIME_DIR or /run"
#define OS_SOCKET_DEFAULT_MODE 0660

/* Whether the daemon can hand its memory to a client. */
#define OS_SHARES_BY_DESCRIPTOR 1

#define OS_PATH_SEPARATORS "/"

/* For the assembler: they enclose constant data, and keep a symbol inside its library. */
#define OS_ASM_BEGIN_CONSTANTS ".pushsection .rodata\n"
#define OS_ASM_END_CONSTANTS ".popsection\n"
#define OS_ASM_HIDE(symbol) ".hidden " symbol "\n"
