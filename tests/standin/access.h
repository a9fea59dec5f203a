/* Checks each load and store of a kernel. Its host build calls the hooks in access.c, which clang's address
 * sanitizer puts in. Only the card's thread is here. */
#pragma once

/* Before each launch, since memory may have been freed. */
void access_forget_regions(void);

/* Flips the highest bit of the exponent in the last number that a kernel wrote. */
void access_spoil_last_store(void);
