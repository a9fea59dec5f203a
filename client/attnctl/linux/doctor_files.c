#include "client/attnctl/linux/doctor_files.h"

#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

const char check_log_place[] = "`journalctl -u attnd`";

void check_glob(const struct check *check, const char *pattern, glob_t *found)
{
    char path[PATH_MAX];

    *found = (glob_t){0};
    snprintf(path, sizeof path, "%s%s", check->root, pattern);
    glob(path, 0, NULL, found);
}

static bool is_listed_in(const struct group *group, const char *user)
{
    for (char **member = group->gr_mem; *member; member++)
        if (strcmp(*member, user) == 0)
            return true;
    return false;
}

static void advise_on_access(const char *path, const struct stat *info)
{
    const struct passwd *self = getpwuid(getuid());
    const struct group *group = getgrgid(info->st_gid);
    const char *user = self ? self->pw_name : "USER";
    mode_t needed = S_ISDIR(info->st_mode) ? S_IXGRP : S_IRGRP | S_IWGRP;

    if ((info->st_mode & needed) != needed || info->st_gid == 0)
        check_advise(
            "Its mode is %03o and its group %s. Ask its owner to open %s to a group that you are in.",
            info->st_mode & 0777, group ? group->gr_name : "unnamed", path);
    else if (!group)
        check_advise("Join its group, %u. For a container, start it with --group-add %u.", info->st_gid,
                     info->st_gid);
    else if (is_listed_in(group, user))
        check_advise("You joined the group %s after this session began. Log out and in again.",
                     group->gr_name);
    else
        check_advise("Run `sudo usermod -aG %s %s`, then log out and in again.", group->gr_name, user);
}

bool check_access(struct check *check, const char *path)
{
    char existing[PATH_MAX], *slash;
    struct stat info;

    if (access(path, R_OK | W_OK) == 0)
        return true;
    check_report(check, PROBLEM, "cannot use %s: %s", path, strerror(errno));

    /* The cause may be a folder above it. */
    snprintf(existing, sizeof existing, "%s", path);
    while (stat(existing, &info) != 0) {
        if (!(slash = strrchr(existing, '/')))
            return false;
        *slash = '\0';
    }
    advise_on_access(existing, &info);
    return false;
}

bool check_socket_access(struct check *check, const char *path)
{
    return access(path, W_OK) == 0 || errno != EACCES || check_access(check, path);
}
