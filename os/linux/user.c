#include "os/user.h"

#include <pwd.h>
#include <unistd.h>

bool os_user_is_privileged(os_user user)
{
    return user == 0 || user == geteuid();
}

os_user os_user_named(const char *name)
{
    const struct passwd *entry = getpwnam(name);

    return entry ? entry->pw_uid : OS_NO_USER;
}
