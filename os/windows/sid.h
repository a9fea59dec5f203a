/* A SID is Windows' name for a user. Any thread. */
#pragma once

#include "os/user.h"
#include "os/windows/win32.h"

struct sid {
    _Alignas(DWORD) BYTE bytes[SECURITY_MAX_SID_SIZE];
};

struct sid_text {
    char string[192];
};

/* The user that a process runs as. The process may have been opened for limited queries only. */
bool sid_of_process(HANDLE process, struct sid *sid);

/* Whether it is the user that this process runs as. */
bool sid_is_own(PSID sid);

/* As in "S-1-5-21-...-1001". */
attnd_status sid_own_text(struct sid_text *text, attnd_error *error);

/* Its last part, the relative identifier. */
os_user sid_number(PSID sid);
