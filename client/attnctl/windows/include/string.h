/* Adds what attnctl uses of GNU's <string.h>. */
#pragma once

#include_next <string.h>

char *strndup(const char *string, size_t most);
void *memmem(const void *bytes, size_t length, const void *wanted, size_t wanted_length);
