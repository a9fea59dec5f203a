#include "os/windows/sid.h"

#include <sddl.h>
#include <stdio.h>

bool sid_of_process(HANDLE process, struct sid *sid)
{
    AUTO_CLOSE_WIN32 HANDLE token = NULL;
    struct {
        TOKEN_USER token;
        struct sid room;
    } user;
    DWORD length;

    return OpenProcessToken(process, TOKEN_QUERY, &token) &&
           GetTokenInformation(token, TokenUser, &user, sizeof user, &length) &&
           CopySid(sizeof *sid, sid, user.token.User.Sid);
}

bool sid_is_own(PSID sid)
{
    struct sid own;

    return sid_of_process(GetCurrentProcess(), &own) && EqualSid(&own, sid);
}

attnd_status sid_own_text(struct sid_text *text, attnd_error *error)
{
    struct sid own;
    char *string;

    if (!sid_of_process(GetCurrentProcess(), &own) || !ConvertSidToStringSidA(&own, &string))
        return error_from_win32(error, "cannot tell which user this process runs as");
    snprintf(text->string, sizeof text->string, "%s", string);
    LocalFree(string);
    return ATTND_OK;
}

os_user sid_number(PSID sid)
{
    const DWORD parts = *GetSidSubAuthorityCount(sid);

    return parts ? *GetSidSubAuthority(sid, parts - 1) : OS_NO_USER;
}
