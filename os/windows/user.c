#include "os/user.h"

#include "base/macros.h"
#include "os/windows/sid.h"

bool os_user_is_privileged(os_user user)
{
    struct sid own;

    return sid_of_process(GetCurrentProcess(), &own) && sid_number(&own) == user;
}

os_user os_user_named(const char *name)
{
    struct sid sid;
    wchar_t domain[256];
    DWORD sid_bytes = sizeof sid, domain_length = ARRAY_SIZE(domain);
    SID_NAME_USE use;

    if (!LookupAccountNameW(NULL, win32_utf16(name).string, &sid, &sid_bytes, domain, &domain_length, &use))
        return OS_NO_USER;
    return use == SidTypeUser ? sid_number(&sid) : OS_NO_USER;
}
