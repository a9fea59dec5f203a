/* What the doctor asks of files. */
#pragma once

#include <glob.h>

#include "client/attnctl/doctor/check.h"

/* Lists the paths under the root that match. The caller frees `found`, even if it is empty. */
void check_glob(const struct check *check, const char *pattern, glob_t *found);

/* Whether this process may read and write a file that exists. If not, it is a problem, with its remedy. */
bool check_access(struct check *check, const char *path);
