#include "os/memory.h"

#include <sys/mman.h>
#include <unistd.h>

uint64_t os_memory_bytes(void)
{
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

void *os_pages_new(uint64_t bytes)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    return pages == MAP_FAILED ? NULL : pages;
}

void os_pages_free(void *pages, uint64_t bytes)
{
    munmap(pages, bytes);
}
