/* SHA-256: libsodium's on Linux, and the system's own on Windows. Any thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define SHA256_BYTES 32

void sha256(const void *data, size_t bytes, uint8_t digest[SHA256_BYTES]);
