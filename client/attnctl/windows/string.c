#include <stdlib.h>
#include <string.h>

char *strndup(const char *string, size_t most)
{
    const size_t length = strnlen(string, most);
    char *copy = calloc(length + 1, 1);

    return copy ? memcpy(copy, string, length) : NULL;
}

void *memmem(const void *bytes, size_t length, const void *wanted, size_t wanted_length)
{
    for (size_t at = 0; at + wanted_length <= length; at++)
        if (memcmp((const char *)bytes + at, wanted, wanted_length) == 0)
            return (char *)bytes + at;
    return NULL;
}
