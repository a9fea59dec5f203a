/* A daemon for one user has little to set, so the Windows build does without the INI parser. */
#include "daemon/config.h"

#include "proto/op/error.h"

attnd_status config_read(const char *path, bool must_exist, struct policy *policy, attnd_error *error)
{
    (void)path, (void)policy;
    if (!must_exist)
        return ATTND_OK;
    return error_set(error, ATTND_UNSUPPORTED,
                     "--config: is not offered on Windows; give the settings as flags");
}
