#include "os/sha256.h"

#include <stdlib.h>

#include "os/windows/win32.h"

#include <bcrypt.h>

static BCRYPT_ALG_HANDLE algorithm;

__attribute__((constructor)) static void open_algorithm(void)
{
    BCryptOpenAlgorithmProvider(&algorithm, BCRYPT_SHA256_ALGORITHM, NULL, 0);
}

/* A digest that was not computed must never be taken for one. */
void sha256(const void *data, size_t bytes, uint8_t digest[SHA256_BYTES])
{
    if (BCryptHash(algorithm, NULL, 0, (UCHAR *)data, (ULONG)bytes, digest, SHA256_BYTES) != 0)
        abort();
}
