#include "os/sha256.h"

#include <sodium/crypto_hash_sha256.h>

void sha256(const void *data, size_t bytes, uint8_t digest[SHA256_BYTES])
{
    crypto_hash_sha256(digest, data, bytes);
}
