/* Bytes as hexadecimal digits in lower case, two for each. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HEX_DIGITS "0123456789abcdef"

/* `text` also gets a NUL. Returns it. */
static inline char *hex_encode(const uint8_t *bytes, size_t count, char *text)
{
    for (size_t i = 0; i < 2 * count; i++)
        text[i] = HEX_DIGITS[i % 2 ? bytes[i / 2] & 15 : bytes[i / 2] >> 4];
    text[2 * count] = '\0';
    return text;
}

/* False unless `text` starts with exactly that many bytes' digits. */
static inline bool hex_decode(const char *text, uint8_t *bytes, size_t count)
{
    if (strspn(text, HEX_DIGITS) != 2 * count)
        return false;
    for (size_t i = 0; i < count; i++, text += 2)
        bytes[i] = (uint8_t)strtoul((char[]){text[0], text[1], '\0'}, NULL, 16);
    return true;
}
