#include "os/memory.h"

#include <errno.h>

#include "os/windows/win32.h"

uint64_t os_memory_bytes(void)
{
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};

    GlobalMemoryStatusEx(&memory);
    return memory.ullTotalPhys;
}

void *os_pages_new(uint64_t bytes)
{
    void *pages = VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);

    if (!pages)
        errno = ENOMEM;
    return pages;
}

void os_pages_free(void *pages, uint64_t bytes)
{
    (void)bytes;
    VirtualFree(pages, 0, MEM_RELEASE);
}
