#include "proto/op/sized.h"

#include <string.h>

#include "base/macros.h"
#include "proto/op/error.h"

/* No struct will grow this large, so a greater size was never set. */
#define SIZE_CEILING 4096

static attnd_status sized_check(const char *name, const void *theirs, size_t least, attnd_error *error)
{
    if (!theirs)
        return error_set(error, ATTND_INVALID, "%s: is NULL", name);

    uint32_t size = *(const uint32_t *)theirs;
    if (size < least || size > SIZE_CEILING)
        return error_set(error, ATTND_INVALID, "%s: size is %u; set it to the size of the struct", name,
                         size);
    return ATTND_OK;
}

attnd_status sized_read(const char *name, void *ours, size_t our_size, const void *theirs, size_t first_size,
                        attnd_error *error)
{
    TRY(sized_check(name, theirs, first_size, error));

    uint32_t size = *(const uint32_t *)theirs;
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return error_set(error, ATTND_UNSUPPORTED,
                             "%s: sets a field that this libattnd (" ATTND_VERSION ") lacks; upgrade it",
                             name);

    size_t common = MIN(size, our_size);
    memcpy(ours, theirs, common);
    memset((char *)ours + common, 0, our_size - common);
    return ATTND_OK;
}

attnd_status sized_check_writable(const char *name, const void *theirs, attnd_error *error)
{
    return sized_check(name, theirs, sizeof(uint32_t), error);
}

attnd_status sized_write(const char *name, void *theirs, const void *ours, size_t our_size,
                         attnd_error *error)
{
    TRY(sized_check_writable(name, theirs, error));

    uint32_t size = *(const uint32_t *)theirs;
    size_t common = MIN(size, our_size);
    memcpy((char *)theirs + sizeof size, (const char *)ours + sizeof size, common - sizeof size);
    memset((char *)theirs + common, 0, size - common);
    return ATTND_OK;
}
