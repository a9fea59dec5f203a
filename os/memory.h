/* The host's memory. Any thread. */
#pragma once

#include <stdint.h>

uint64_t os_memory_bytes(void);

/* Zeroed pages, which cost nothing until they are touched. NULL, with errno set, on failure. */
void *os_pages_new(uint64_t bytes);
void os_pages_free(void *pages, uint64_t bytes);
