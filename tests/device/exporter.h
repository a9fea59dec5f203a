/* An exporter plays a client with a GPU allocation of its own, on HIP or CUDA. It belongs to one test. */
#pragma once

#include "driver/card.h"

/* Every runtime's granule divides it. */
#define EXPORT_BYTES (2 * MIB)

struct exporter {
    struct card card;
    char pci_address[32];

    uint64_t address;
    uint64_t handle; /* if it is shared by fd */
    int fd;
    unsigned char ipc_handle[64];
};

/* A symbol of the driver's library that its table lacks, or NULL. */
void *runtime_find(const struct driver *driver, const char *hip_name, const char *cuda_name);

/* Allocates EXPORT_BYTES. Returns false, with nothing to close, if the runtime cannot export that way. */
bool exporter_open(struct exporter *exporter, const struct runtime *runtime, const char *library, bool by_fd);
void exporter_close(struct exporter *exporter);

/* These wait. */
void exporter_write(struct exporter *exporter, const void *data, size_t bytes);
void exporter_read(struct exporter *exporter, void *data, size_t bytes);
